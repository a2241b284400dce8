"""A run folder: its settings, checkpoint, metrics and TensorBoard events."""

import io
import json
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors
import safetensors.torch
import xxhash
from filelock import FileLock, Timeout
from torch import Tensor

from nin.errors import InputError
from nin.files import PARTIAL, write_whole
from nin.formats import MODEL_FILE
from nin.formats.safetensors import checksum, read_tensors
from nin.training.plan import Plan

RUN_VERSION = 1
SETTINGS, CHECKPOINT, METRICS, REPORT = "settings.json", "checkpoint.safetensors", "metrics.jsonl", "report.html"
VALIDATION = "validation.npy"
EVENTS, _LOCK = "events.out.tfevents.nin", ".lock"

Row = dict[str, float]  # one epoch's metrics


@dataclass
class Checkpoint:
    step: int
    seconds: float
    history: list[Row]
    tensors: dict[str, Tensor]
    # How the run has been computed, so that it can go on alike. None where that is not known, or does not apply.
    bf16: bool | None = None
    fused: bool | None = None  # by the GPU's kernels


class Run:
    """The writer of one folder. With no folder, a run that keeps nothing."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self._lock: FileLock | None = None
        self._made: list[Path] = []

    def claim(self, resume: bool) -> bool:
        """Take the folder, and say whether it holds a finished run."""
        if (folder := self.folder) is None:
            return False
        try:
            self._check_free(folder, resume)
            self._made = [path for path in (folder, *folder.parents) if not path.exists()]
            folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(folder / _LOCK)
            lock.acquire(timeout=0)
            self._lock = lock
            self._check_free(folder, resume)
        except Timeout:
            raise InputError(
                f"Another process is training in {folder}. Wait for it, or choose another --out."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot keep a run in {folder}: {error.strerror}. Choose another --out.") from None
        for leftover in folder.glob(f".*{PARTIAL}*"):
            leftover.unlink()
        return (folder / MODEL_FILE).exists()

    @staticmethod
    def _check_free(folder: Path, resume: bool) -> None:
        if (folder / SETTINGS).exists():
            if not resume:
                raise InputError(f"{folder} holds a run already. Choose another --out, or go on with it by --resume.")
        elif folder.exists() and any(not path.name.startswith(".") for path in folder.iterdir()):
            raise InputError(f"{folder} is not empty, and is not a run. Choose a new or empty folder for --out.")

    def close(self) -> None:
        """Give the folder up. One that never got its settings is removed, if it was made for this run."""
        if self._lock is None or self.folder is None:
            return
        unused = not (self.folder / SETTINGS).exists()
        self._lock.release()
        if unused:
            with suppress(OSError):
                (self.folder / _LOCK).unlink(missing_ok=True)
                for path in self._made:
                    path.rmdir()

    def begin(self, plan: Plan, held_out: np.ndarray) -> None:
        """`held_out` has the fingerprints of the validation images."""
        self._write(SETTINGS, json.dumps(_settings(plan), indent=2).encode() + b"\n")
        np.save(buffer := io.BytesIO(), held_out)
        self._write(VALIDATION, buffer.getvalue())

    def held_out(self) -> np.ndarray | None:
        """What `begin` was given, if the work in the folder has that record. Without it the split is made again."""
        if self.folder is None or not self.has_progress():
            return None
        try:
            return np.load(self.folder / VALIDATION)
        except (OSError, ValueError, EOFError):
            return None

    def has_progress(self) -> bool:
        return bool(self.folder and any((self.folder / name).exists() for name in (CHECKPOINT, MODEL_FILE)))

    def earlier_plan(self) -> Plan | None:
        """The plan of the work that the folder holds, if it holds any."""
        if self.folder is None or not self.has_progress():
            return None
        try:
            stored = msgspec.json.decode((self.folder / SETTINGS).read_bytes(), type=dict)
        except (OSError, msgspec.DecodeError) as error:
            raise InputError(f"{self.folder / SETTINGS} is damaged ({error}). Start a new run.") from None
        if stored.get("format_version") != RUN_VERSION:
            raise InputError(f"{self.folder} has run format version {stored.get('format_version')}. Upgrade nin.")
        return Plan.parse(stored.get("plan"), f"settings in {self.folder}")

    def check_same(self, then: Plan, plan: Plan) -> None:
        """Refuse to go on from work that was done on other data or settings."""
        resplit = (then.recipe.val, then.card.architecture.size) != (plan.recipe.val, plan.card.architecture.size)
        if then.data != plan.data and not resplit and then.reading == plan.reading:
            raise InputError(
                f"Cannot resume {self.folder}: the data has changed (its images, labels or validation split; "
                f"{then.images:,} training images then, {plan.images:,} now). Restore it, or start a new run."
            )
        if changes := list(_differences(_settings(then)["plan"], _settings(plan)["plan"])):
            raise InputError(
                f"Cannot resume {self.folder}: {'; '.join(changes[:4])}. Repeat its settings, or start a new run."
            )

    def save(self, checkpoint: Checkpoint) -> None:
        if self.folder:
            facts = {name: value for name, value in vars(checkpoint).items() if name != "tensors"}
            tensors = {name: t.detach().cpu().contiguous() for name, t in checkpoint.tensors.items()}
            metadata = {"nin-checkpoint": json.dumps(facts), "checksum": checksum(tensors), "run": self._identity()}
            self._write(CHECKPOINT, safetensors.torch.save(tensors, metadata))

    def restore(self) -> Checkpoint | None:
        if self.folder is None or not (path := self.folder / CHECKPOINT).exists():
            return None
        try:
            tensors, metadata = read_tensors(path)
            checkpoint = Checkpoint(**json.loads(metadata["nin-checkpoint"]), tensors=tensors)
            if "checksum" in metadata and metadata["checksum"] != checksum(tensors):
                raise ValueError("its tensors do not match their checksum")
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError, msgspec.DecodeError) as error:
            raise InputError(f"{path} is damaged ({error}). Delete it to start the run afresh.") from None
        if "run" in metadata and metadata["run"] != self._identity():
            raise InputError(f"{path} was saved by a run with other data or settings. Delete it to start afresh.")
        return checkpoint

    def _identity(self) -> str:
        """A fingerprint of the settings that the run began with."""
        assert self.folder is not None
        settings = msgspec.json.decode((self.folder / SETTINGS).read_bytes())
        return xxhash.xxh3_64_hexdigest(msgspec.json.encode(settings, order="sorted"))

    def log(self, history: list[Row], first: int) -> None:
        """Append the rows from `first` on. From 0, the logs are written anew, which drops what a crash left ahead."""
        if self.folder is None:
            return
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        mode = "ab" if first else "wb"
        with (self.folder / METRICS).open(mode) as metrics, (self.folder / EVENTS).open(mode) as events:
            records = RecordWriter(events)
            if not first:
                records.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
            for row in history[first:]:
                metrics.write(json.dumps(row).encode() + b"\n")
                event = Event(wall_time=time.time(), step=int(row["epoch"]))
                for name in sorted(row.keys() - {"epoch", "step"}):
                    event.summary.value.add(tag="/".join(reversed(name.split("_"))), simple_value=row[name])
                records.write(event.SerializeToString())

    def _write(self, name: str, content: bytes) -> None:
        if self.folder:
            write_whole(self.folder / name, content)


def _settings(plan: Plan) -> dict[str, Any]:
    return {"format_version": RUN_VERSION, "plan": msgspec.json.decode(msgspec.json.encode(plan))}


def _differences(then: Any, now: Any, name: str = "") -> Iterator[str]:
    if isinstance(then, dict) and isinstance(now, dict):
        for key in now | then:
            yield from _differences(then.get(key), now.get(key), key)
    elif then != now:
        yield f"{name} was {then} and is now {now}" if len(f"{then}{now}") < 80 else f"its {name} differ"
