"""The evidence of paths and file names: labels by a pattern, and the patients or clips that they name."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from functools import lru_cache

from nin.data.sources import words
from nin.data.sources.proposal import Proposal
from nin.data.sources.tree import Place
from nin.errors import InputError, Way, some

_USUAL_PATTERNS = (
    r"([^/]*[^\W\d_])[ _.(-]*\d+\)?\.\w+$",  # great_dane_12.jpg
    r"(?:^|/)([^/_. -]+)[_. -][^/]*\.\w+$",  # cat_0a3f.jpg
    r"[_-]([^/_.-]+)\.\w+$",  # 0012_cat.jpg
)
_SAYS_NOTHING = frozenset({"dsc", "dscn", "dscf", "pxl", "photo", "pic", "frame", "screenshot", "copy", "file"})
_KINDS = "|".join((*words.PEOPLE, *words.SPECIMENS, *words.CLIPS))
_IDENTITY = re.compile(rf"(?<![a-z])({_KINDS})[ _-]?(?:id)?[ _-]?(\d+)", re.IGNORECASE)
_FRAME = re.compile(r"(.*?)[ _.-]*(?<![a-z])frame[ _-]?\d+", re.IGNORECASE)
_SIDE = re.compile(r"(.*\d)[ _-](?:left|right|od|os)\.\w+", re.IGNORECASE)  # of one patient
_WORTH_A_LOOK = re.compile(rf"frame|left|right|o[ds]\.|{_KINDS}")


def matched(places: Collection[Place], pattern: str) -> dict[Place, str]:
    search = re.compile(pattern).search
    return {place: match[1] for place in places if (match := search("/".join(place))) and match[1]}


def propose_pattern(places: Collection[Place], pattern: str) -> Proposal:
    labels = _matched_somewhere(places, pattern, "--label-pattern")
    left_out = {place: "it does not match --label-pattern" for place in places if place not in labels}
    return Proposal("the paths, by --label-pattern", labels, left_out=left_out)


def propose_group_pattern(places: Collection[Place], pattern: str) -> Proposal:
    return Proposal("the paths, by --group-pattern", groups=_matched_somewhere(places, pattern, "--group-pattern"))


def _matched_somewhere(places: Collection[Place], pattern: str, option: str) -> dict[Place, str]:
    if found := matched(places, pattern):
        return found
    raise InputError(f"{option} matches none of the paths, which are such as {some(map('/'.join, places), 3)}.")


def pattern_ways(places: Collection[Place]) -> Iterator[Way]:
    """Each usual pattern that sorts the files into classes."""
    offered: list[int] = []  # how many classes each gave
    for pattern in _USUAL_PATTERNS:
        labels = matched(places, pattern)
        counts = Counter(labels.values())
        telling = [label for label, count in counts.items() if count > 1 and not _says_nothing(label)]
        covered = sum(counts[label] for label in telling)
        if len(telling) < 2 or covered < 0.9 * len(labels) or covered < len(places) / 4 or len(counts) in offered:
            continue
        if offered and all(label.isdecimal() for label in telling):
            continue
        offered.append(len(counts))
        yield Way(f"For labels from the files' names ({some(sorted(counts), 4)})", ["--label-pattern", pattern])


def _says_nothing(label: str) -> bool:
    return label.casefold() in _SAYS_NOTHING or words.is_container(label) or bool(words.split_named(label))


def propose_groups(labels: dict[Place, str], splits: dict[Place, str]) -> Proposal:
    """`patient012/left.png`, `person7_scan_2.jpg`, `video3/0001.png` and `kitchen/frame_12.png` each name a group."""
    groups, clips = dict[Place, str](), dict[Place, str]()
    for place, label in labels.items():
        identity = _in_folders(place[:-1], label)
        if identity is None and _WORTH_A_LOOK.search(place[-1].lower()):
            identity = _IDENTITY.search(place[-1])
            if identity and not re.search(r"\w", words.stem(place[-1])[identity.end() :]):
                identity = None  # the number only counts the files
            if identity is None and (frame := _FRAME.match(place[-1])):
                groups[place] = "/".join((*place[:-1], frame[1]))
            elif identity is None and (side := _SIDE.fullmatch(place[-1])):
                groups[place] = f"{splits.get(place, 'train')}/{side[1]}"
        if identity:
            named = clips if identity[1].casefold() in words.CLIPS else groups
            named[place] = identity[1].casefold() + identity[2]
    if len({(group, labels[place]) for place, group in groups.items()}) == len({labels[place] for place in groups}):
        groups = {}  # one for each class: they name the classes again
    return Proposal("the names in the paths", groups=groups | _told_apart(clips, splits))


@lru_cache(1 << 10)
def _in_folders(folders: Place, label: str) -> re.Match[str] | None:
    return next((match for name in folders if name != label and (match := _IDENTITY.search(name))), None)


def _told_apart(clips: dict[Place, str], splits: dict[Place, str]) -> dict[Place, str]:
    """`cat/video1` and `dog/video1` are one clip whose frames were sorted, unless both have the same frames."""
    frames = {(splits.get(place), clip, place[-1]) for place, clip in clips.items()}
    if len(frames) < len(clips):
        return {place: "/".join((*place[:-1], clip)) for place, clip in clips.items()}
    return {place: f"{splits.get(place, 'train')}/{clip}" for place, clip in clips.items()}
