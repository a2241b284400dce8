"""Distillation."""

import signal

import numpy as np
import pytest
from helpers import COLOURS, SMALL, blobs, cli, save, write_blobs
from PIL import Image
from test_resume import assert_identical, at_step

import nin
from nin.training.teacher import Teacher

SIZE = (24, 40)  # of the shared run, which is the teacher here
NAMES = np.array(list(COLOURS))


@pytest.fixture(autouse=True)
def _no_earlier_answers(tmp_path, monkeypatch):
    monkeypatch.setenv("NIN_CACHE", str(tmp_path / "cache"))


def test_unlabelled_images_teach_what_the_labels_cannot(run, capsys):
    """The labelled images are blank, so all that the student knows is from the teacher."""
    blank = np.random.default_rng(0).integers(90, 150, (3, *SIZE, 3), dtype=np.uint8)
    unlabelled = blobs(96, SIZE, seed=1)[0]
    student = nin.train(blank, NAMES, teacher=run, unlabelled=unlabelled, arch=SMALL, epochs=6, val=0)
    x, y, _ = blobs(30, SIZE, seed=2)
    assert student.evaluate(x, NAMES[y]).accuracy > 0.9
    assert student.evaluate(unlabelled, NAMES[np.arange(96) % 3]).trained_on == 96
    said = capsys.readouterr().err
    assert "Unlabelled: 96 images" in said and "degrees, mirror" in said


def test_copies_of_held_out_images_are_left_out_and_both_models_are_scored(run, small_toml, tmp_path):
    for seed, split in enumerate(("train", "val", "test"), 1):
        write_blobs(tmp_path / "data" / split, 9, size=SIZE, seed=seed)
    write_blobs(tmp_path / "more" / "images" / "part_1", 12, size=SIZE, seed=4)
    for split in ("val", "test"):
        with Image.open(min((tmp_path / "data" / split).rglob("*.png"))) as image:
            save(tmp_path / "more" / f"{split}.jpg", image, quality=95, subsampling=0)
    options = ["--teacher", run, "--unlabelled", tmp_path / "more", "--arch", small_toml, "--epochs", 1]
    said = cli("train", tmp_path / "data", "--out", tmp_path / "run", *options).err
    assert "Unlabelled: 12 images, having left out copies: 1 of val, 1 of test" in said
    heading, teacher, student = (line.split() for line in said.splitlines()[-3:])
    assert heading[:4] == ["On", "9", "test", "images"] and teacher[:2] == ["Teacher", "100.00%"]
    assert student[1] == f"{nin.load(tmp_path / 'run').evaluate(tmp_path / 'data').accuracy:.2%}"


def test_a_student_resumes_exactly_and_the_teacher_answers_once(run, tmp_path, monkeypatch):
    asked, ask = [], Teacher._ask
    monkeypatch.setattr(Teacher, "_ask", lambda self, images: asked.append(len(images)) or ask(self, images))
    x, y, _ = blobs(12, SIZE, seed=1)
    np.save(tmp_path / "more.npy", blobs(20, SIZE, seed=2)[0])
    options = {"arch": SMALL, "epochs": 2, "batch_size": 8, "val": 0, "device": "cpu"}
    taught = options | {"teacher": run, "unlabelled": tmp_path / "more.npy"}
    nin.train(x, NAMES[y], out=tmp_path / "whole", **taught)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        at_step(patch, 2, lambda: signal.raise_signal(signal.SIGINT))
        nin.train(x, NAMES[y], out=tmp_path / "broken", **taught)
    with pytest.raises(nin.InputError, match="Repeat its --teacher"):
        nin.train(x, NAMES[y], out=tmp_path / "broken", resume=True, **options)
    nin.train(x, NAMES[y], out=tmp_path / "broken", resume=True, **taught)
    assert_identical(tmp_path / "whole", tmp_path / "broken")
    assert asked == [12, 20]


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"teacher": None, "unlabelled": "anywhere"}, "Add --teacher"),
        ({"backbone": "auto"}, "takes no --backbone"),
        ({"teacher": "cifar10"}, "must be those of the data"),
        ({"unlabelled": blobs(6, SIZE)[0]}, "Every unlabelled image is a copy"),
    ],
)
def test_what_cannot_be_taught_is_refused(options, says, run):
    x, y, _ = blobs(6, SIZE)
    with pytest.raises(nin.InputError, match=says):
        nin.train(x, NAMES[y], **{"teacher": run} | options)
