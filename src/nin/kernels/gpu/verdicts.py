"""What the self-check found, kept in the cache."""

import hashlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import torch

from nin.console import log
from nin.files import cache_folder, write_whole
from nin.kernels.gpu.card import Card
from nin.kernels.gpu.forms import Case
from nin.records import Record

if TYPE_CHECKING:
    from nin.kernels.gpu.launch import Launcher


class Settings(Record, frozen=True, kw_only=True):
    """How one kernel is launched."""

    rows: int  # pixels in a tile
    columns: int  # channels that one program owns
    warps: int = 4
    stages: int = 1  # tiles that are being fetched at a time
    programs: int = 1  # on each of the card's processors
    factors_first: bool = False  # apply batch norm's backward factors in a pass of their own, which spares registers


class Verdict(Record, frozen=True, kw_only=True):
    objection: str | None = None  # why the kernels are not to be used
    eager_objection: str | None = None  # why not outside a CUDA graph, where launching them takes time too
    settings: dict[str, Settings] = {}  # noqa: RUF012 (msgspec copies it)


@dataclass
class Outcome:
    """A verdict as one process holds it."""

    verdict: Verdict
    launcher: "Launcher | None" = None
    kept_in: Path | None = None
    announced: bool = False

    def launcher_for(self, card: Card, graphed: bool) -> "Launcher | None":
        """None if the kernels are turned away. The first time, a line says why."""
        objection = self.verdict.objection or (None if graphed else self.verdict.eager_objection)
        if objection is None:
            return self.launcher
        if not self.announced:
            self.announced = True
            line = f"The fused kernels are not used on the {card.name}, as {objection}. Plain modules run instead."
            log.warning(f"{line} Delete {self.kept_in} to check them again." if self.kept_in else line)
        return None


def failure(error: Exception) -> str:
    """An error as an objection. Triton wraps the cause in a listing of the kernel's source."""
    while error.__cause__ is not None and isinstance(error.__cause__, Exception):
        error = error.__cause__
    last_line = str(error).strip().rpartition("\n")[2]
    return f"they failed to compile or to run ({type(error).__name__}: {last_line[:200]})"


def path_of(card: Card, case: Case) -> Path:
    name = hashlib.sha256(repr((card, _software(), case)).encode()).hexdigest()[:24]
    return cache_folder("kernels") / f"{name}.json"


def load(card: Card, case: Case) -> Verdict | None:
    try:
        return msgspec.json.decode(path_of(card, case).read_bytes(), type=Verdict)
    except (OSError, ImportError, msgspec.DecodeError):
        return None


def save(card: Card, case: Case, verdict: Verdict) -> Path | None:
    try:
        path = path_of(card, case)
        write_whole(path, msgspec.json.encode(verdict))
    except OSError:  # without a cache, each process checks for itself
        return None
    return path


@cache
def _software() -> tuple[object, ...]:
    """All that could change a verdict, this package's own kernels included."""
    import triton

    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    libraries = torch.__version__, torch.version.cuda, torch.backends.cudnn.version(), triton.__version__
    return *libraries, hashlib.sha256(sources).hexdigest()
