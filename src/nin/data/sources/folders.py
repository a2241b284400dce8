"""Class folders, with or without split folders and wrappers."""

from collections import defaultdict

from nin.data.listing import File, Listing, Sample, Skipped, split_named
from nin.data.sources.tree import Tree
from nin.errors import InputError, some

Entries = list[tuple[tuple[str, ...], File]]  # the folders that remain above a file, and the file


def read_folders(images: Tree, origin: object) -> Listing:
    skipped: list[Skipped] = []
    top = _unwrapped([(parts[:-1], file) for parts, file in images.items()], skipped, stop_at_split=True)
    splits = {name: split for name in top if (split := split_named(name))}
    if splits and (any(_is_nested(top[name]) for name in splits) or len(splits) == len(top)):
        samples = _split_then_class(top, splits, skipped, origin)
    else:
        samples = _class_then_split(top, origin)
    if not samples:
        raise InputError(
            f"{origin} has images but no class folders. Put each class's images in a folder named after it, "
            "or pass a CSV file of paths and labels."
        )
    return Listing.of(samples, skipped)


def _is_nested(entries: Entries) -> bool:
    return any(folders for folders, _ in entries)


def _unwrapped(
    entries: Entries, skipped: list[Skipped], stop_at_split: bool = False, classes: frozenset[str] = frozenset()
) -> dict[str, Entries]:
    """The entries by folder, at the first level that is more than one wrapper folder."""
    while True:
        by_folder: dict[str, Entries] = defaultdict(list)
        for folders, file in entries:
            if folders:
                by_folder[folders[0]].append((folders[1:], file))
            else:
                skipped.append(Skipped(file.name, "it is in no class folder"))
        if len(by_folder) != 1:
            return by_folder
        ((name, entries),) = by_folder.items()
        if not _is_nested(entries) or name in classes:
            return by_folder
        if stop_at_split and split_named(name) and not any(f and split_named(f[0]) for f, _ in entries):
            return by_folder


def _split_then_class(
    top: dict[str, Entries], splits: dict[str, str], skipped: list[Skipped], origin: object
) -> list[Sample]:
    strays = [name for name in top if name not in splits]
    if any(_is_nested(top[name]) for name in strays) or (strays and not _is_nested(_training(top, splits))):
        raise InputError(
            f"{origin} has split folders ({some(splits)}) beside other folders of images ({some(strays)}), so its "
            "layout is ambiguous. Pass the folder that holds the class folders, or move the others away."
        )
    skipped += [Skipped(file.name, "it is in no split folder") for name in strays for _, file in top[name]]
    if len(set(splits.values())) < len(splits):
        raise InputError(f"{origin} has two folders for one split ({some(splits)}). Merge them or move one away.")
    samples: list[Sample] = []
    for name in sorted(splits, key=lambda name: splits[name] != "train"):
        known = frozenset(sample.label for sample in samples)
        by_class = _unwrapped(top[name], skipped, classes=known)
        found = [Sample(file, label, splits[name]) for label, entries in by_class.items() for _, file in entries]
        if known and len(by_class) == 1 and known.isdisjoint(by_class):  # such as test/unknown/ or val/images/
            skipped += [Skipped(sample.file.name, "its folder is not one of the training classes") for sample in found]
        else:
            samples += found
    return samples


def _training(top: dict[str, Entries], splits: dict[str, str]) -> Entries:
    return next((top[name] for name, split in splits.items() if split == "train"), [])


def _class_then_split(top: dict[str, Entries], origin: object) -> list[Sample]:
    """`cat/a.jpg`, or `cat/train/a.jpg`. Other folders inside a class belong to it."""
    samples = []
    below: dict[str, set[str]] = defaultdict(set)
    for label, entries in top.items():
        for folders, file in entries:
            split = split_named(folders[0]) if folders else None
            if split and len(folders) > 1:
                raise InputError(
                    f"{origin} seems to hold several data sets ({some(top)}): {label}/{folders[0]} has folders of "
                    "its own. Pass one of them."
                )
            below[label].add(folders[0] if folders and not split else "")
            samples.append(Sample(file, label, split or "train"))
    inner = list(below.values())
    if len(inner) > 1 and len(inner[0]) > 1 and "" not in inner[0] and all(names == inner[0] for names in inner):
        raise InputError(
            f"Every folder of {origin} ({some(top)}) holds the same folders ({some(sorted(inner[0]))}), so either "
            "could be the classes. Pass one of the outer folders, or a CSV file of paths and labels."
        )
    return samples
