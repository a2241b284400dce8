"""Groups, clips and copies stay on one side, and figures are of images that the model has not met."""

import shutil

import numpy as np
import pytest
from helpers import COLOURS, SMALL, blobs, cli, noise, save, write_blobs, write_files
from PIL import Image
from scipy.stats import binomtest

import nin
from nin.data.dataset import load, with_kin
from nin.data.reading import Reading
from nin.data.sources import open_source
from nin.data.splits import with_validation


def sides(data, **options):
    dataset = with_validation(with_kin(load(open_source(data, Reading.of(**options)), (12, 12))), 0.25)
    return {split: [images.name(i) for i in range(len(images))] for split, images in dataset.splits.items()}


def photo(seed, side=48):
    return Image.fromarray(noise(seed, (5, 5))).resize((side, side), Image.Resampling.BICUBIC)


@pytest.fixture(scope="module")
def flat(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("flat"), *(f"{i}.png" for i in range(48)))


def with_column(root, heading, cell):
    rows = (f"{i}.png,{'ab'[i % 2]},{cell(i)},x" for i in range(48))
    (root / "labels.csv").write_text("\n".join([f"path,label,{heading},remark", *rows]))
    return root / "labels.csv"


@pytest.mark.parametrize("heading", ["patient_id", "PatientID", "Subject", "video", "lesion id", "wafer_id", "kfold"])
def test_such_a_column_groups(flat, heading):
    table = with_column(flat, heading, lambda i: i // 6)
    groups = {
        split: {int(name.rpartition("/")[2][:-4]) // 6 for name in names} for split, names in sides(table).items()
    }
    assert len(groups["val"]) == 2 and groups["val"].isdisjoint(groups["train"])
    assert f"column {heading}: {'folds' if heading == 'kfold' else 'groups'}" in cli("inspect", table).out


def test_every_column_is_named_and_any_can_group(flat):
    table = with_column(flat, "farm", lambda i: f"f{i // 12}")
    found = nin.inspect(table)
    assert "labels.csv: column path: images; column label: labels; columns farm, remark: unused" in found.notes
    assert (found.groups, nin.inspect(table, groups="farm").groups) == ({}, {"train": 4})
    assert nin.inspect(with_column(flat, "patient", lambda i: i // 6), groups="none").groups == {}
    with pytest.raises(nin.InputError, match=r"no column 'frm' .* path, label, patient, remark"):
        nin.inspect(table, groups="frm")


@pytest.mark.parametrize(
    ("heading", "cells"), [("fold", ("train", "test")), ("Usage", ("Training", "PublicTest")), ("is_train", (1, 0))]
)
def test_such_a_column_splits(flat, heading, cells):
    found = nin.inspect(with_column(flat, heading, lambda i: cells[i >= 40]))
    assert found.splits == {"train": {"a": 20, "b": 20}, "test": {"a": 4, "b": 4}}


@pytest.mark.parametrize(
    "name",
    [
        "{label}/video{clip}/frame{frame}.png",
        "{label}/clip_{clip}_{frame}.png",
        "{label}/{label}{clip}y/frame_{frame}.png",
    ],
)
def test_a_clip_that_is_named_stays_on_one_side(tmp_path, name):
    clips = {
        name.format(label=label, clip=c, frame=f): (label, c) for label in "ab" for c in range(4) for f in range(5)
    }
    write_files(tmp_path, *clips)
    found = {split: {clips[n.removeprefix(f"{tmp_path}/")] for n in names} for split, names in sides(tmp_path).items()}
    assert len(found["val"]) == 2 and found["val"].isdisjoint(found["train"])


def test_a_clip_is_known_by_its_frames_and_a_folder_of_photos_is_none(tmp_path):
    for clip, title in enumerate(["kitchen", "garden", "street", "attic", "hall", "roof", "yard", "shed"]):
        wide = np.asarray(photo(clip, 96))
        for frame in range(5):
            save(tmp_path / "clips" / "ab"[clip // 4] / title / f"{frame:03}.png", wide[:64, frame : frame + 64])
            save(tmp_path / "stills" / "ab"[clip // 4] / title / f"{frame:03}.png", photo(10 * clip + frame))
    assert (nin.inspect(tmp_path / "clips").groups, nin.inspect(tmp_path / "stills").groups) == ({"train": 8}, {})


def surface(seed):
    rng = np.random.default_rng(seed)
    blotches = np.asarray(Image.fromarray(rng.normal(128, 3, (8, 8)).astype(np.float32)).resize((96, 96)))
    return Image.fromarray((blotches + rng.normal(0, 2, (96, 96))).round().astype(np.uint8))


def garment(seed, sample=np.load(nin.__path__[0] + "/assets/fashion-mnist-sample.npz")):  # noqa: B008
    return Image.fromarray(sample["x_test"][seed].squeeze())


def form(seed):
    page = np.full((160, 120), 250, np.uint8)
    page[20::28, 10:110] = 0
    for line, length in enumerate(np.random.default_rng(seed).integers(10, 90, 5)):
        page[10 + 28 * line : 17 + 28 * line, 15 : 15 + length : 3] = 30
    return Image.fromarray(page)


@pytest.mark.parametrize("picture", [photo, surface, garment, form])
def test_copies_are_found_and_no_others(tmp_path, picture):
    for i in range(32):
        image = picture(i)
        save(tmp_path / f"a/{i}.png", image)
        if i % 4 == 3:
            save(tmp_path / f"b/{i}.png", image.resize((image.width // 2, image.height // 2)))
        elif i % 4:
            save(tmp_path / f"b/{i}.{'jpg' if i % 4 == 1 else 'webp'}", image, quality=60)
    found = [
        [path.rpartition("/")[2].partition(".")[0] for path in paths] for paths in nin.inspect(tmp_path).duplicates
    ]
    assert sorted(found) == sorted([str(i)] * 2 for i in range(32) if i % 4)


def test_shots_of_one_part_are_not_copies(tmp_path):
    part, rng = np.asarray(photo(0, 96)), np.random.default_rng(0)
    for i in range(24):
        save(tmp_path / "ab"[i % 2] / f"{i}.jpg", (part + rng.normal(0, 3, part.shape)).clip(0, 255).astype(np.uint8))
    assert nin.inspect(tmp_path).duplicates == []


def test_the_search_finds_the_nearest_in_a_large_set():
    from nin.data.images.sketches import nearest

    rng = np.random.default_rng(0)
    points = rng.normal(size=(4000, 64)).astype(np.float32)
    found = nearest(np.concatenate([points, points + rng.normal(0, 0.05, points.shape).astype(np.float32)]), 2)
    assert np.mean(found.rows[:4000, 0] == np.arange(4000, 8000)) > 0.99


def test_the_test_figure_stands_beside_validations_and_counts_groups(tmp_path, small_toml):
    rows = ["path,label,patient,split"]
    for i, (image, label) in enumerate(zip(*blobs(72)[:2], strict=True)):
        save(tmp_path / f"{i}.png", image)
        rows.append(f"{i}.png,{label},p{i // 6},{'train' if i < 48 else 'test'}")
    (tmp_path / "t.csv").write_text("\n".join(rows))
    outcome = cli("train", tmp_path / "t.csv", "--out", tmp_path / "run", "--arch", small_toml, "--epochs", 2)
    validation, test = (line for line in outcome.err.splitlines() if line.startswith("Accuracy"))
    result = nin.load(tmp_path / "run").evaluate(tmp_path / "t.csv")
    assert "on 6 validation images in one group" in validation and test == result.headline()
    assert f"{result.accuracy:.1%}</b>" in (tmp_path / "run/report.html").read_text().partition("on test images")[2]
    assert (result.count, result.groups) == (24, 4)
    hits = 4 * result.accuracy
    around = [binomtest(int(k), 4).proportion_ci(method="wilson") for k in (np.floor(hits), np.ceil(hits))]
    assert around[0].low - 1e-6 <= result.interval[0] <= around[1].low + 1e-6


def test_images_added_since_are_scored_and_training_images_saved_again_are_not(run, photos, tmp_path, capsys):
    grown = write_blobs(shutil.copytree(photos, tmp_path / "grown"), 300, size=(24, 40), seed=4)
    for path in photos.glob("red/*.png"):
        save(grown / "red" / f"again-{path.stem}.jpg", Image.open(path), quality=90)
    result = nin.load(run).evaluate(grown)
    assert (result.split, result.count, result.groups, result.trained_on) == ("new", 340, 330, 0)
    assert "310 new" in capsys.readouterr().err


def test_training_images_saved_again_are_known_without_their_originals(tmp_path):
    for i in range(40):
        save(tmp_path / "first" / "ab"[i % 2] / f"{i}.png", photo(i))
        save(tmp_path / "jpeg" / "ab"[i % 2] / f"{i}.jpg", photo(i))
        save(tmp_path / "bmp" / "ab"[i % 2] / f"{i}.bmp", photo(i))
    nin.train(tmp_path / "first", out=tmp_path / "run", arch=SMALL, epochs=1, val=0)
    assert nin.load(tmp_path / "run").evaluate(tmp_path / "jpeg").trained_on == 40
    alone = nin.load(shutil.copy(tmp_path / "run/model.safetensors", tmp_path / "m.safetensors"))
    assert alone.evaluate(tmp_path / "bmp").trained_on == 40


def test_the_options_are_kept_for_eval_and_resume(tmp_path, small_toml):
    names = list(COLOURS)
    for i, (image, label) in enumerate(zip(*blobs(36)[:2], strict=True)):
        save(tmp_path / "data" / ("spoilt" if i >= 30 else "images") / f"{names[label]}_{i}.png", image)
    train = ("train", tmp_path / "data", "--out", tmp_path / "run", "--arch", small_toml, "--epochs", 1, "--val", 0.2)
    first = cli(*train, "--label-pattern", r"(\w+)_\d", "--exclude", "spoilt")
    assert "--exclude spoilt leaves out 6 file(s)" in first.err
    result = cli("eval", tmp_path / "run", tmp_path / "data", "--json").json
    assert (result["split"], result["count"]) == ("val", 6)
    assert cli("eval", tmp_path / "run", write_blobs(tmp_path / "folders", 9, seed=1), "--json").json["count"] == 9
    assert "finished already" in cli(*train, "--resume").err
    assert "exclude was" in cli(*train, "--resume", "--exclude", "*_3?.png").err


def test_a_class_named_unsure_is_told_from_no_answer(tmp_path):
    images, labels, _ = blobs(12, classes=2)
    model = nin.train(images, np.array(["sure", "unsure"])[labels], arch=SMALL, epochs=1, val=0)
    (doubtful,), (answered,) = (model.predict(images[1], threshold=threshold) for threshold in (1, 0))
    assert (doubtful.label, doubtful.unsure) == ("(unsure)", True)
    assert (answered.label, answered.unsure) == (answered.best, False)
