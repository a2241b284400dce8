import shutil

import numpy as np
from helpers import noise, save, write_files
from hypothesis import given
from hypothesis import strategies as st

from nin.data.dataset import load, with_kin
from nin.data.sources import open_source
from nin.data.splits import with_validation


def split(data, fraction=0.25, rule="stratified"):
    return with_validation(with_kin(load(open_source(data), (4, 4))), fraction, rule)


def sides(dataset):
    return {images.name(i): name for name, images in dataset.splits.items() for i in range(len(images))}


def arrays(counts):
    labels = np.repeat(np.arange(len(counts)), counts)
    return np.random.default_rng(0).integers(256, size=(len(labels), 4, 4), dtype=np.uint8), labels


@given(st.lists(st.integers(1, 60), min_size=1, max_size=5), st.floats(0.01, 0.9))
def test_each_class_gives_its_share_and_keeps_an_image(counts, fraction):
    dataset = split(arrays([*counts, 10]), fraction)
    for count, kept, held in zip(counts, dataset.counts("train"), dataset.counts("val"), strict=False):
        assert kept + held == count and kept >= 1 and abs(held - fraction * count) <= 1
        assert held >= 1 or count < 4


def test_the_order_of_the_images_does_not_matter():
    x, y = arrays([30, 30])
    held = [set(split(data).splits["val"].fact("key")) for data in ((x, y), (x[::-1], y[::-1]))]
    assert held[0] == held[1]


def test_no_validation_and_the_papers_holdout():
    assert list(split(arrays([9, 9]), 0).splits) == ["train"]
    assert split(arrays([6, 6]), 1 / 6, "last").splits["val"].places.tolist() == [10, 11]


def test_copies_stay_on_one_side(tmp_path):
    for i in range(24):
        for suffix in ("png", "bmp"):
            save(tmp_path / "ab"[i % 2] / f"{i}.{suffix}", noise(i))
    found = sides(split(tmp_path))
    assert all(side == found[name.replace(".bmp", ".png")] for name, side in found.items())
    assert list(found.values()).count("val") == 12


def test_a_group_stays_on_one_side(tmp_path):
    write_files(tmp_path, *(f"{i}.png" for i in range(48)))
    rows = (f"{i}.png,{'ab'[i % 2]},patient {i // 6}" for i in range(48))
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,group", *rows]))
    groups = {name: set(images.places // 6) for name, images in split(tmp_path / "labels.csv").splits.items()}
    assert len(groups["val"]) == 2 and groups["val"].isdisjoint(groups["train"])


def test_added_images_move_no_old_one(tmp_path):
    root, before = tmp_path / "data", {}
    for count in (8, 20, 21, 80):
        for i in range(count):
            save(root / "ab"[i % 2] / f"{i}.png", noise(i))
        now = sides(split(root))
        assert before.items() <= now.items() and abs(list(now.values()).count("val") - count / 4) <= 1
        before = now
    copies = [shutil.copytree(root, tmp_path / name) for name in ("one", "two")]
    assert len({tuple(split(copy).splits["val"].fact("key")) for copy in copies}) == 1
