"""What one kind of evidence says about the images. `choose.py` weighs these against each other."""

from dataclasses import dataclass, field

from nin.data.listing import Skipped
from nin.data.sources.tree import Place
from nin.errors import LayoutError


@dataclass
class Proposal:
    source: str  # the evidence, as a message names it; a table's path below the data
    labels: dict[Place, str] = field(default_factory=dict)
    splits: dict[Place, str] = field(default_factory=dict)
    groups: dict[Place, str] = field(default_factory=dict)
    left_out: dict[Place, str] = field(default_factory=dict)  # why it gives these no label
    doubt: LayoutError | None = None  # why no labels can be taken from it unasked

    @property
    def classes(self) -> set[str]:
        return set(self.labels.values())


@dataclass
class TableProposal(Proposal):
    listed: list[Place] = field(default_factory=list)
    named_split: str | None = None  # the split that the file itself is named for
    folds: dict[Place, str] = field(default_factory=dict)
    candidates: dict[str, dict[Place, str]] = field(default_factory=dict)  # the columns that could be the labels
    uses: dict[str, str] = field(default_factory=dict)  # by heading: what each column gives, or "" for nothing
    label_column: str | None = None
    excluded: int = 0  # rows
    missing: list[Skipped] = field(default_factory=list)  # rows whose file was not found
