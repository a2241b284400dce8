"""Find the clips that no name gives away: runs of numbered files that change little from one to the next."""

from collections.abc import Sequence

import numpy as np

_FEWEST_FRAMES = 3
_LIKENESS = 0.4  # of the distance between runs of one class


def find_clips(names: Sequence[str], labels: np.ndarray, sketches: np.ndarray) -> list[str]:
    """Each file's clip, or "". A run is the files whose paths differ only in a last number."""
    runs: dict[tuple[int, str], list[tuple[int, int]]] = {}
    for i, (name, label) in enumerate(zip(names, labels.tolist(), strict=True)):
        stem = name.rpartition(".")[0]
        start = stem.rstrip("0123456789")
        if 0 < len(stem) - len(start) < 20:
            runs.setdefault((label, start), []).append((int(stem[len(start) :]), i))
    by_class: dict[int, dict[str, list[int]]] = {}
    for (label, start), frames in runs.items():
        if len(frames) >= _FEWEST_FRAMES:
            by_class.setdefault(label, {})[start] = [i for _, i in sorted(frames)]
    clips = [""] * len(names)
    for members in by_class.values():
        if len(members) < 2:
            continue
        ordered = [sketches[run].astype(np.float32) for run in members.values()]
        between = np.median(np.linalg.norm(np.diff([run[len(run) // 2] for run in ordered], axis=0), axis=1))
        steps = [np.median(np.linalg.norm(np.diff(run, axis=0), axis=1)) for run in ordered]
        if np.median(steps) < _LIKENESS * between:
            for start, run in members.items():
                for i in run:
                    clips[i] = start
    return clips
