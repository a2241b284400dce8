"""Everything about a model except its tensors. A model file and an ONNX export both carry it as JSON."""

import json
from typing import Annotated, Any, Literal

import msgspec

from nin.data.images.tones import WHITE, Tones
from nin.data.reading import Reading
from nin.errors import InputError
from nin.models.spec import Architecture
from nin.records import Positive, Record
from nin.tasks.task import Task

FORMAT_VERSION = 1

Preprocessing = Literal["standardize", "scale", "gcn-zca", "local-contrast"]


class Grid(Record, frozen=True, kw_only=True):
    """Along each axis, map cell `i` sees `field` pixels of the network's input, centred `offset + i * stride` in."""

    offset: tuple[float, float]  # from the top edge, and from the left
    stride: Annotated[int, msgspec.Meta(ge=1)]
    field: Annotated[int, msgspec.Meta(ge=1)]
    sharp: bool = False  # a thing lights only the one or two cells nearest to it, as on a backbone


class Card(Record, frozen=True, kw_only=True):
    architecture: Architecture  # with the model's own size, channels and class count
    classes: tuple[str, ...]
    task: Task = Task()
    preprocessing: Preprocessing = "standardize"
    resize: Literal["stretch-bilinear"] = "stretch-bilinear"
    value_range: tuple[float, float] | None = None  # black and white in images of more than 8 bits
    dimmest: float | None = None  # the high level of the darkest such image in training
    backdrop: Annotated[int, msgspec.Meta(ge=0, le=255)] = WHITE  # the grey level behind transparency
    temperature: Positive = 1.0  # the network's maps and logits are divided by it
    grid: Grid | None = None
    training: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)

    def __post_init__(self) -> None:
        if not len(self.classes) == len(set(self.classes)) == self.architecture.classes:
            raise ValueError(f"the network needs {self.architecture.classes} different class names")
        head, task = self.architecture.head, self.task
        if task.is_presence != (head.kind == "odds") or task.background != head.blank:
            raise ValueError("the network's head is not that of the task")
        if len(task.thresholds) not in (0, len(self.classes)) or (task.background or 0) >= len(self.classes):
            raise ValueError("the task does not fit the classes")
        if self.value_range and not self.value_range[0] < self.value_range[1]:
            raise ValueError("the value range is empty")

    @property
    def tones(self) -> Tones:
        return Tones(self.value_range, self.backdrop, self.dimmest)

    @property
    def reading(self) -> Reading:
        """How its training data was read."""
        return Reading.parse(self.training.get("reading", {}), "model card")

    def to_metadata(self) -> dict[str, str]:
        return {"nin": json.dumps({"format_version": FORMAT_VERSION, **msgspec.to_builtins(self)})}

    @classmethod
    def from_metadata(cls, metadata: dict[str, str] | None, origin: object) -> "Card":
        if not metadata or "nin" not in metadata:
            raise InputError(f"{origin} is not a nin model: it has no model card. Pass a file that nin wrote.")
        try:
            fields = msgspec.json.decode(metadata["nin"], type=dict)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(f"{origin} is damaged: its model card is unreadable ({error}).") from None
        version = fields.pop("format_version", None)
        if version != FORMAT_VERSION:
            raise InputError(
                f"{origin} has format version {version}, and this nin reads version {FORMAT_VERSION}. Upgrade nin."
            )
        return cls.parse(fields, f"model card in {origin}")
