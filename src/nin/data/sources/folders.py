"""The folders' evidence: classes, with or without split folders and wrappers."""

import glob
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from nin.data.sources import words
from nin.data.sources.proposal import Proposal
from nin.data.sources.tree import Place
from nin.errors import LayoutError, Way, some

_NOT_CLASSES = ("patient", "case", "study", "slide", "session", "day", *words.CLIPS)  # when a number follows


class Folder(NamedTuple):
    """The folders that hold images, at or below one path."""

    path: Place
    holders: list[Place]

    def children(self) -> dict[str, "Folder"]:
        depth, found = len(self.path), dict[str, Folder]()
        for holder in self.holders:
            if len(holder) > depth:
                found.setdefault(holder[depth], Folder(holder[: depth + 1], [])).holders.append(holder)
        return found

    @property
    def is_nested(self) -> bool:
        return any(len(holder) > len(self.path) for holder in self.holders)


class Shelf(NamedTuple):
    """Where the images of one folder belong."""

    label: str
    split: str | None
    class_folder: Place


def propose_folders(
    places: Collection[Place], origin: object, known: Collection[str] = (), has_masks: bool = False
) -> Proposal:
    """`known` names are classes, whatever they look like."""
    proposal = Proposal("the folders' names")
    reasons: dict[Place, str] = {}
    try:
        shelves = _shelves(Folder((), list(dict.fromkeys(place[:-1] for place in places))), reasons, origin)
    except LayoutError as doubt:
        proposal.doubt = doubt
        return proposal
    for place in places:
        if shelf := shelves.get(place[:-1]):
            proposal.labels[place] = shelf.label
            if shelf.split:
                proposal.splits[place] = shelf.split
        else:
            proposal.left_out[place] = reasons.get(place[:-1], "it is in no class folder")
    if not shelves:
        proposal.doubt = LayoutError(
            f"{origin} has images but no class folders. Put each class's images in a folder named after it, "
            "or pass a CSV file of paths and labels."
        )
    elif not proposal.classes <= set(known):
        proposal.doubt = _doubt(shelves, origin, has_masks)
    return proposal


def folder_splits(labels: dict[Place, str]) -> dict[Place, str]:
    """The split folders above images whose labels come from elsewhere."""
    holders = {place[:-1] for place in labels}
    children = defaultdict(set)
    for holder in holders:
        for depth, name in enumerate(holder):
            children[holder[:depth]].add(name)
    classes = {label.casefold() for label in labels.values()}
    named = {parent: _certain_splits(names, classes) for parent, names in children.items()}
    found = {}
    for holder in holders:
        for depth, name in enumerate(holder):  # the innermost decides, as in train/val/
            if split := named[holder[:depth]].get(name):
                found[holder] = split
    return {place: found[place[:-1]] for place in labels if place[:-1] in found}


def _certain_splits(siblings: set[str], classes: set[str]) -> dict[str, str]:
    """A lone `valid` may be a class, beside `invalid`."""
    splits = {name: split for name, split in words.split_folders(siblings).items() if name.casefold() not in classes}
    if len(set(splits.values())) > 1:
        return splits
    return {name: split for name, split in splits.items() if name.casefold() not in ("valid", "dev")}


def _shelves(root: Folder, reasons: dict[Place, str], origin: object) -> dict[Place, Shelf]:
    top = _unwrapped(root, stop_at_split=True)
    splits = words.split_folders(top)
    if splits and (any(top[name].is_nested for name in splits) or len(splits) == len(top)):
        return _split_then_class(top, splits, reasons, origin)
    return _class_then_split(top, origin)


def _unwrapped(folder: Folder, stop_at_split: bool = False, classes: Collection[str] = ()) -> dict[str, Folder]:
    """The folders at the first level that is more than one wrapper."""
    while True:
        children = folder.children()
        if len(children) != 1:
            return children
        ((name, folder),) = children.items()
        if not folder.is_nested or name in classes:
            return children
        if stop_at_split and words.split_named(name) and not any(map(words.split_named, folder.children())):
            return children


def _split_then_class(
    top: dict[str, Folder], splits: dict[str, str], reasons: dict[Place, str], origin: object
) -> dict[Place, Shelf]:
    strays = {name: folder for name, folder in top.items() if name not in splits}
    has_classes = any(top[name].is_nested for name, split in splits.items() if split == "train")
    if any(folder.is_nested for folder in strays.values()) or (strays and not has_classes):
        raise LayoutError(
            f"{origin} has split folders ({some(splits)}) beside other folders of images ({some(strays)}), so its "
            "layout is ambiguous.",
            [Way("To read the split folders alone", _excluding(strays.values()))],
        )
    for folder in strays.values():
        reasons |= dict.fromkeys(folder.holders, "it is in no split folder")
    by_split = defaultdict(list)
    for name, split in splits.items():
        if top[name].is_nested:
            by_split[split].append(top[name])
    for first, *others in by_split.values():
        if others:
            raise LayoutError(
                f"{origin} has two folders for one split ({some(splits)}).",
                [Way(f"To read {first.path[-1]} for it", _excluding(others))],
            )
    shelves: dict[Place, Shelf] = {}
    for split in sorted(by_split, key=lambda split: split != "train"):
        known = {shelf.label for shelf in shelves.values()}
        by_class = _unwrapped(by_split[split][0], classes=known)
        for label, folder in by_class.items():
            if known and len(by_class) == 1 and label not in known:  # such as test/unknown/ or val/images/
                reasons |= dict.fromkeys(folder.holders, "its folder is not one of the training classes")
            else:
                shelves |= dict.fromkeys(folder.holders, Shelf(label, split, folder.path))
    return shelves


def _class_then_split(top: dict[str, Folder], origin: object) -> dict[Place, Shelf]:
    """`cat/a.jpg`, or `cat/train/a.jpg`. Other folders inside a class belong to it."""
    shelves: dict[Place, Shelf] = {}
    for label, folder in top.items():
        shelves |= dict.fromkeys(folder.holders, Shelf(label, None, folder.path))
        for name, inner in folder.children().items():
            split = words.split_named(name)
            if split and inner.is_nested:
                raise LayoutError(
                    f"{origin} seems to hold several data sets ({some(top)}): {label}/{name} has folders of its own.",
                    [Way(f"To read {label}", inside="/".join(folder.path))],
                )
            shelves |= dict.fromkeys(inner.holders, Shelf(label, split, folder.path))
    _check_levels(top, origin)
    return shelves


def _check_levels(top: dict[str, Folder], origin: object) -> None:
    """Where each folder holds the same folders, the inner ones may be the classes."""
    inner = [frozenset(folder.children()) for folder in top.values()]
    has_own_images = any(folder.path in folder.holders for folder in top.values())
    if len(top) < 2 or has_own_images:
        return
    counts = Counter(name for names in inner for name in names)
    shared = [name for name, count in counts.items() if count > 1]
    numbered = (*words.PEOPLE, *words.SPECIMENS, *words.CLIPS)
    if len(counts) < 2 or 2 * len(shared) < len(counts) or any(map(words.split_named, counts)):
        return
    if all(words.is_numbered(name, numbered) or words.is_shard(name) or words.is_container(name) for name in counts):
        return
    depth = len(next(iter(top.values())).path) - 1
    by_inner = Way("For the inner ones", ["--label-pattern", _folder_at(depth + 1)])
    if not all(map(words.is_shard, top)):
        when = "For the inner ones, with each outer one on one side of the split"
        by_inner = Way(when, [*by_inner.options, "--group-pattern", _folder_at(depth)])
    ways = [by_inner, Way("For the outer ones", ["--label-pattern", _folder_at(depth)])]
    if masks := list(filter(words.mentions_masks, counts)):
        ways.insert(0, Way(f"For the outer ones, without {some(masks)}", excluding(masks)))
    raise LayoutError(
        f"The folders of {origin} ({some(top)}) hold the same folders ({some(sorted(shared))}), so either "
        "could be the classes.",
        ways,
    )


def _doubt(shelves: dict[Place, Shelf], origin: object, has_masks: bool) -> LayoutError | None:
    """Whether the folders that would be classes are named like something else."""
    folders = {shelf.class_folder: shelf.label for shelf in shelves.values()}
    names = sorted(set(folders.values()))
    odd = [name for name in names if words.is_container(name) or words.is_annotation(name) or words.is_unlabelled(name)]
    what = "are named like stores of pictures or annotations"
    parts = [name for name in names if words.is_shard(name) or words.is_numbered(name, _NOT_CLASSES)]
    if 2 * len(parts) > len(names):
        odd, what = parts, "are named like parts of one collection"
    elif has_masks and _are_serial_numbers(names):
        odd, what = names, "are numbered like the items of a segmentation set"
    elif len(set(words.split_folders(names).values())) > 1 and len(names) <= 4:
        odd, what = list(words.split_folders(names)), "are named like splits"
    if not odd:
        return None
    ways = []
    depths = {len(path) - 1 for path in folders}
    if len(names) - len(odd) > 1:
        unwanted = (Folder(path, []) for path, label in folders.items() if label in odd)
        ways.append(Way("To read the other folders as classes", _excluding(unwanted)))
    if len(depths) == 1 and len(names) > 1 and folders.keys().isdisjoint(shelves):
        ways.append(Way("If the folders inside them are the classes", ["--label-pattern", _folder_at(min(depths) + 1)]))
    if len(names) > 1:
        pattern = _folder_at(min(depths)) if len(depths) == 1 else f"(?:^|/)({'|'.join(map(re.escape, names))})/"
        ways.append(Way(f"If {some(names, 3)} are classes after all", ["--label-pattern", pattern]))
    return LayoutError(
        f"In {origin}, the folders that would be classes ({some(odd)}) {what}. Labels come from class folders, "
        "a table, or the files' names.",
        ways,
    )


def _are_serial_numbers(names: list[str]) -> bool:
    """`kos01` to `kos50`, but not `class1` or `c1`."""
    prefixes = {"".join(words.letters(name)) for name in names}
    return len(names) >= 5 and len(prefixes) == 1 and prefixes.isdisjoint({"", "c", "n", "class", "label", "grade"})


def _folder_at(depth: int) -> str:
    return "^" + "[^/]+/" * depth + "([^/]+)/"


def _excluding(folders: Iterable[Folder]) -> list[str]:
    return excluding("/".join(folder.path) for folder in folders)


def excluding(paths: Iterable[str]) -> list[str]:
    return [word for path in paths for word in ("--exclude", glob.escape(path))]
