"""The commands that give an account of something: `eval`, `inspect` and `summary`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument

import nin
from nin.cli.options import (
    Data,
    Device,
    Exclude,
    GroupPattern,
    Groups,
    Json,
    LabelPattern,
    Labels,
    Model,
    MultiLabel,
    option,
)
from nin.cli.outputs import check_output
from nin.cli.printing import percent, print_json, print_table
from nin.console import plain
from nin.errors import InputError

_ROWS = 40  # of a list on a terminal; the JSON has them all
_COPIES = 4  # of one picture, on a line


def evaluate(
    model: Model,
    data: Data,
    json: Json = False,
    report: Annotated[Path | None, option("Write the HTML report too.", metavar="FILE.html")] = None,
    device: Device = None,
    labels: Labels = None,
    groups: Groups = None,
    label_pattern: LabelPattern = None,
    group_pattern: GroupPattern = None,
    exclude: Exclude = None,
    multi_label: MultiLabel = None,
) -> None:
    """Measure a model on the test split, else the validation split, else the images that are new to it."""
    if report:
        check_output(report, model, [data], lambda path: path.suffix.lower() in (".html", ".htm"))
    classifier = nin.load(model, device)
    result = classifier.evaluate(
        data,
        labels=labels,
        groups=groups,
        label_pattern=label_pattern,
        group_pattern=group_pattern,
        exclude=exclude,
        multi_label=multi_label,
    )
    if report:
        from nin.report.page import report_on

        report_on(classifier, result, report)
    if json:
        print_json(result.to_dict())
        return
    scores = [s for s in result.classes if s.f1 is not None]
    if len(scores) > _ROWS:
        print(f"The weakest {_ROWS} of {len(scores):,} classes:")
        scores = sorted(scores, key=lambda s: s.f1 or 0)[:_ROWS]
    heading = ["Class", "Images", "Precision", "Recall", "F1"]
    rows = [[s.name, s.count, percent(s.precision), percent(s.recall), percent(s.f1)] for s in scores]
    if result.findings():
        heading += ["Average precision", "Threshold"]
        for row, s in zip(rows, scores, strict=True):
            row += [percent(s.average_precision), percent(s.threshold)]
    print_table(heading, rows)
    if result.confusions:
        print("\nCommonest mistakes:", plain(", ".join(f"{a} as {b} ({n})" for a, b, n in result.confusions[:3])))
    print(
        f"Mean recall {result.balanced_accuracy:.2%}, loss {result.loss:.4f}, "
        f"calibration error {result.calibration_error:.2%}"
    )
    if findings := result.findings():
        print(findings)
    print(result.headline())


def inspect(
    data: Data,
    json: Json = False,
    val: Annotated[float, option("Show the split that `train` would make at this fraction.")] = 0.0,
    labels: Labels = None,
    groups: Groups = None,
    label_pattern: LabelPattern = None,
    group_pattern: GroupPattern = None,
    exclude: Exclude = None,
    multi_label: MultiLabel = None,
) -> None:
    """Count a data set's images, and find broken files and duplicates."""
    found = nin.inspect(
        data,
        val,
        labels=labels,
        groups=groups,
        label_pattern=label_pattern,
        group_pattern=group_pattern,
        exclude=exclude,
        multi_label=multi_label,
    )
    if json:
        print_json(asdict(found))
        return
    print(found.headline(), "Median size {}x{}".format(*found.sizes["median"]), sep="\n")
    print(*map(plain, found.account()), "", sep="\n")
    rows = ((name, *(counts.get(name, 0) for counts in found.splits.values())) for name in found.classes)
    print_table(("Class", *found.splits), rows)
    lists = {
        "Skipped": [f"{s['path']}: {s['reason']}" for s in found.skipped],
        "Duplicates": [_copies(group) for group in found.duplicates],
        "Pictures in two splits": [_copies(group) for group in found.across_splits],
        "Pictures in two classes": [_copies(group) for group in found.across_classes],
    }
    lists |= {"Groups in two splits": found.groups_across_splits} if found.groups_across_splits else {}
    print()
    for title, lines in lists.items():
        print(f"{title}: {len(lines):,}", *(f"  {plain(line)}" for line in lines[:_ROWS]), sep="\n")
        if len(lines) > _ROWS:
            print("  ... (--json lists them all)")


def _copies(group: list[str]) -> str:
    line = " = ".join(group[:_COPIES])
    return line if len(group) <= _COPIES else f"{line} and {len(group) - _COPIES:,} more"


def summary(
    model: Annotated[str, Argument(metavar="MODEL|ARCH", help="A model, an architecture's name, or its TOML file.")],
    json: Json = False,
    size: Annotated[str | None, option("For an architecture: the images' size.", metavar="N|HxW")] = None,
    classes: Annotated[int | None, option("For an architecture: the number of classes.")] = None,
    channels: Annotated[int | None, option("For an architecture: the images' channels.")] = None,
) -> None:
    """List a network's layers, with their shapes, parameters and multiply-adds."""
    from nin.formats import shipped
    from nin.models.network import build
    from nin.models.table import ARCHITECTURES

    path = Path(model)
    is_path = path.exists() or model != path.stem or model in shipped()
    if model in ARCHITECTURES or path.suffix.lower() == ".toml" or not is_path:
        network = nin.create_model(model, classes, in_channels=channels, size=size)
    elif (size, classes, channels) != (None, None, None):
        raise InputError("A trained model has its own size, classes and channels. Those options are for architectures.")
    else:
        network = build(nin.load(model, "cpu").card.architecture)
    result = nin.summarize(network)
    if json:
        print_json(asdict(result))
        return
    print(f"{plain(result.architecture)} on {'x'.join(map(str, result.input))}\n")
    rows = ((r.name, r.kind, "x".join(map(str, r.output)), r.parameters or "", r.macs or "") for r in result.layers)
    print_table(
        ("Layer", "Kind", "Output", "Parameters", "Multiply-adds"),
        [*rows, ("Total", "", "", result.parameters, result.macs)],
        2,
    )
    if result.trainable != result.parameters:
        print(f"\n{result.parameters - result.trainable:,} of the parameters are frozen.")
