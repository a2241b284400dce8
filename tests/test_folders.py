"""Class folders as people really keep them."""

import shutil
import unicodedata
import zipfile

import numpy as np
import pytest
from helpers import cli, noise, save, write_files
from PIL import Image

import nin
from nin.data.dataset import load
from nin.data.sources import open_source, tree

BOTH = {"cat": 1, "dog": 1}


@pytest.mark.parametrize(
    ("files", "splits"),
    [
        ("cat/a.jpg dog/b.JPG", {"train": BOTH}),
        ("wrap/more/cat/a.png wrap/more/dog/b.png", {"train": BOTH}),
        ("cat/kitten/a.png dog/b.png", {"train": BOTH}),
        (
            "Train/cat/a.png Train/dog/b.png VALID/cat/c.png test/dog/d.png",
            {"train": BOTH, "val": {"cat": 1}, "test": {"dog": 1}},
        ),
        (
            "w/train/images/cat/a.png w/train/images/dog/b.png w/validation/images/cat/c.png",
            {"train": BOTH, "val": {"cat": 1}},
        ),
        (
            "seg_train/seg_train/cat/a.png seg_train/seg_train/dog/b.png seg_test/seg_test/dog/c.png",
            {"train": BOTH, "test": {"dog": 1}},
        ),
        ("cat/train/a.png dog/train/b.png cat/val/c.png", {"train": BOTH, "val": {"cat": 1}}),
        ("train/cat/a.png train/dog/b.png test/c.png", {"train": BOTH}),
        ("train/cat/a.png train/dog/b.png test/unknown/c.png", {"train": BOTH}),
        ("bus/a.png train/b.png", {"train": {"bus": 1, "train": 1}}),
        ("test/cat/a.png test/dog/b.png", {"test": BOTH}),
        ("cat/a dog/b.dat", {"train": BOTH}),
    ],
)
@pytest.mark.parametrize("zipped", [False, True])
def test_layouts(tmp_path, files, splits, zipped):
    root = write_files(tmp_path / "data", *files.split())
    assert nin.inspect(shutil.make_archive(tmp_path / "z", "zip", root) if zipped else root).splits == splits


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("a.png b.png", "no class folders"),
        ("train/a.png test/b.png", "no class folders"),
        ("train/cat/a.png extra/cat/b.png", "ambiguous"),
        ("train/cat/a.png val/cat/b.png valid/cat/c.png", "two folders for one split"),
        ("one/train/cat/a.png two/train/cat/b.png", "several data sets"),
        ("day1/cat/a.png day1/dog/b.png day2/cat/c.png day2/dog/d.png", "either could be the classes"),
    ],
)
def test_an_ambiguous_layout_says_what_was_seen(tmp_path, files, message):
    with pytest.raises(nin.InputError, match=message):
        nin.inspect(write_files(tmp_path, *files.split()))


def test_litter_is_neither_a_class_nor_a_sample(tmp_path):
    litter = ["__MACOSX/cat/._a.png", "cat/._a.png", ".ipynb_checkpoints/a.png", "cat/@eaDir/a.png/thumb.jpg"]
    write_files(tmp_path, "cat/a.png", "dog/b.png", *litter)
    for name in ("cat/Thumbs.db", "cat/a.xml", "dog/desktop.ini", "labels/a.txt", ".DS_Store", "notes.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x")
    (tmp_path / "cat" / "loop").symlink_to(tmp_path)
    found = nin.inspect(tmp_path)
    assert (found.classes, found.splits, found.skipped) == (["cat", "dog"], {"train": BOTH}, [])


def test_broken_files_are_named_and_skipped(tmp_path):
    write_files(tmp_path, "cat/a.png", "dog/b.png", "loose.png")
    (tmp_path / "cat/cut.jpg").write_bytes(save(tmp_path / "cat/cut.jpg", noise(9, (64, 64))).read_bytes()[:900])
    (tmp_path / "cat/empty.png").touch()
    (tmp_path / "dog/text.jpg").write_text("hello")
    (tmp_path / "dog/gone.jpg").symlink_to("nowhere")
    found = cli("inspect", tmp_path, "--json").json
    assert found["splits"] == {"train": BOTH}
    assert {s["path"].rpartition("/")[2] for s in found["skipped"] if s["reason"]} == {
        "cut.jpg",
        "empty.png",
        "text.jpg",
        "gone.jpg",
        "loose.png",
    }


def test_names_are_kept_and_numbers_sort_as_numbers(tmp_path):
    decomposed = unicodedata.normalize("NFD", "café")
    write_files(
        tmp_path,
        "train/10/a.png",
        "train/2/a.png",
        "train/고양이/사진 1.png",
        "train/café/a.png",
        f"test/{decomposed}/a.png",
    )
    assert nin.inspect(tmp_path).classes == ["2", "10", "café", "고양이"]
    assert "고양이" in cli("inspect", tmp_path).out


def test_copies_are_found_across_splits_classes_and_formats(tmp_path):
    write_files(tmp_path, "train/cat/a.png", "train/dog/b.png", "test/dog/c.png")
    picture = Image.fromarray(noise(7, (6, 6))).resize((300, 300), Image.Resampling.BICUBIC)
    save(tmp_path / "train/cat/big.png", picture)
    save(tmp_path / "test/cat/small.jpg", picture.resize((200, 200)), quality=90)
    shutil.copy(tmp_path / "train/cat/a.png", tmp_path / "train/dog/a.png")
    found = nin.inspect(tmp_path)
    assert len(found.duplicates) == 2
    assert found.across_splits == [[str(tmp_path / "train/cat/big.png"), str(tmp_path / "test/cat/small.jpg")]]
    assert found.across_classes == [[str(tmp_path / "train/cat/a.png"), str(tmp_path / "train/dog/a.png")]]


def test_the_cache_decodes_only_what_changed(tmp_path, monkeypatch):
    from nin.data.images import store

    write_files(tmp_path, "cat/a.png", "cat/b.png", "dog/c.png")
    before = sorted(tmp_path.rglob("*"))
    load(open_source(tmp_path), (12, 12))
    decoded, real = [], store.decode
    monkeypatch.setattr(store, "decode", lambda s, **rest: (decoded.append(isinstance(s, bytes)), real(s, **rest))[1])
    load(open_source(tmp_path), (12, 12))
    assert not decoded and sorted(tmp_path.rglob("*")) == before
    save(tmp_path / "cat/b.png", noise(50))
    pixels = load(open_source(tmp_path), (12, 12)).splits["train"].pixels(slice(None))
    assert sum(decoded) == 1 and (pixels == [noise(0), noise(50), noise(2)]).all()


def test_a_damaged_cache_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("NIN_CACHE", str(tmp_path / "cache"))
    root = write_files(tmp_path / "data", "cat/a.png", "dog/b.png")
    for pattern in ("*.u8", "index"):
        load(open_source(root), (12, 12))
        next((tmp_path / "cache").rglob(pattern)).write_bytes(b"x")
        assert (load(open_source(root), (12, 12)).splits["train"].pixels(slice(None)) == [noise(0), noise(1)]).all()


def test_grey_stays_grey_unless_any_image_has_colour(tmp_path):
    for name in ("a/1.png", "b/2.jpg"):
        save(tmp_path / name, noise(0)[..., 0])
    assert nin.inspect(tmp_path).channels == 1
    save(tmp_path / "b/3.png", noise(1))
    assert nin.inspect(tmp_path).channels == 3


@pytest.mark.parametrize(("dark", "light", "rule"), [(100, 4000, (0, 4095)), (30_000, 31_000, (30_000, 31_000))])
def test_deep_images_share_one_rule(tmp_path, dark, light, rule):
    for name, value in (("train/a/1.png", dark), ("train/b/2.tif", light), ("test/a/3.png", 65535)):
        save(tmp_path / name, np.full((8, 8), value, np.uint16))
    for _ in ("decoded", "cached"):
        dataset = load(open_source(tmp_path), (8, 8))
        low, high = dataset.splits["train"].pixels(slice(None))[:, 0, 0, 0]
        assert dataset.tones.value_range == rule and low < 10 and high > 245


def test_archives_past_the_limit_or_damaged_are_refused(tmp_path, monkeypatch):
    root = write_files(tmp_path / "data", "cat/a.png", "dog/b.png")
    archives = [shutil.make_archive(tmp_path / "z", kind, root) for kind in ("zip", "gztar")]
    with monkeypatch.context() as patch:
        patch.setattr(tree, "MAX_UNPACKED_BYTES", 600)
        for archive in archives:
            with pytest.raises(nin.InputError, match="unpacks to more than the limit"):
                nin.inspect(archive)
    assert nin.inspect(archives[1]).splits == {"train": BOTH}
    for name in ("bad.zip", "bad.tar.gz"):
        (tmp_path / name).write_text("no")
        with pytest.raises(nin.InputError, match="damaged"):
            nin.inspect(tmp_path / name)


def test_a_zip_with_windows_separators(tmp_path):
    content = save(tmp_path / "a.png", noise(0)).read_bytes()
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("cat\\a.png", content)
        archive.writestr("dog\\a.png", content)
    assert nin.inspect(tmp_path / "a.zip").splits == {"train": BOTH}
