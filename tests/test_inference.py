import shutil

import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch
from helpers import COLOURS, SMALL, blobs, probabilities, save, write_blobs
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn import metrics

import nin
from nin.data.dataset import load, with_kin
from nin.data.sources import open_source
from nin.inference.scoring import score
from nin.tasks.calibration import fit_temperature
from nin.tasks.task import Task


@pytest.fixture(scope="module")
def model(run):
    return nin.load(run)


def test_predict_agrees_with_eval_and_each_logit_is_its_maps_mean(model, photos):
    result = model.evaluate(photos)
    predictions = model.predict([result.images.name(i) for i in range(result.count)])
    assert [p.label for p in predictions] == [model.classes[i] for i in result.predicted]
    assert [p.confidence for p in predictions] == pytest.approx(result.confidence, abs=1e-5)
    for p in predictions:
        np.testing.assert_allclose(p.maps.mean((1, 2)), p.logits, atol=1e-5)
        np.testing.assert_allclose(list(p.probabilities.values()), scipy.special.softmax(p.logits), atol=1e-6)


def test_every_kind_of_input(model, tmp_path):
    x = blobs(2, (30, 30), seed=4)[0]
    paths = [save(tmp_path / f"{i}.png", image) for i, image in enumerate(x)]
    expected = probabilities(model, paths)
    for images in (
        tmp_path,
        x,
        iter(x),
        torch.from_numpy(x).permute(0, 3, 1, 2) / 255,
        [Image.fromarray(x[0]), str(paths[1])],
    ):
        np.testing.assert_allclose(probabilities(model, images), expected, atol=1e-5)
    assert len(model.predict(x[0])) == len(model.predict(x[0, ..., 0])) == len(model.predict(paths[0])) == 1
    assert model.predict([]) == []


def test_an_unreadable_image_raises_or_streams_as_a_failure(model):
    images = ["missing.png", blobs(1)[0][0]]
    with pytest.raises(nin.ImageError, match=r"missing\.png: No such file"):
        model.predict(images)
    assert [type(result) for result in model.stream(images)] == [nin.Failure, nin.Prediction]
    assert [result.path for result in model.stream(images[:1])] == ["missing.png"]


def test_a_stream_does_not_read_far_ahead(model):
    taken = []
    next(model.stream(taken.append(i) or Image.new("RGB", (4, 4)) for i in range(10**6)))
    assert len(taken) < 2000


def test_threshold_and_top(model):
    (p,) = model.predict(blobs(1, (24, 40))[0], threshold=1)
    assert (p.label, p.best) == ("unsure", "blue")
    assert p.top(2) == sorted(p.probabilities.items(), key=lambda item: -item[1])[:2]


def test_eval_says_which_images_and_passes_no_training_image_off(model, run, photos, tmp_path):
    moved = shutil.copytree(photos, tmp_path / "moved")
    alone = nin.load(shutil.copy(run / "model.safetensors", tmp_path))
    assert (alone.evaluate(moved).split, alone.evaluate(moved).count) == ("val", 30)
    fresh = write_blobs(tmp_path / "new" / "train", 9, seed=2)
    assert (model.evaluate(fresh).split, model.evaluate(fresh).count) == ("all", 9)
    write_blobs(tmp_path / "new" / "test", 4, names=("blue",), seed=3)
    assert (model.evaluate(tmp_path / "new").split, model.evaluate(tmp_path / "new").count) == ("test", 4)
    result = nin.train(fresh, arch=SMALL, epochs=1, val=0).evaluate(fresh)
    assert (result.split, result.trained_on) == ("train", 9) and "not a test" in result.headline()


def test_labels_go_by_name(model, tmp_path, capsys):
    write_blobs(tmp_path, 12, size=(24, 40), seed=7)
    (tmp_path / "blue").rename(tmp_path / "zebra")
    result = model.evaluate(tmp_path)
    assert (result.count, result.accuracy) == (8, 1) and "zebra" in capsys.readouterr().err
    assert model.evaluate(*blobs(9, (24, 40), seed=7)[:2]).accuracy == 1  # numbers count through the model's list
    with pytest.raises(nin.InputError, match="none of the model's"):
        model.evaluate(blobs(2)[0], ["x", "y"])


@given(st.integers(0, 1000), st.integers(1, 60))
def test_metrics_match_scikit_learn(seed, count):
    rng = np.random.default_rng(seed)
    logits, labels, classes = rng.normal(size=(count, 3)), rng.integers(3, size=count), list(COLOURS)
    dataset = load(
        open_source((np.arange(count, dtype=np.uint8).reshape(-1, 1, 1), np.array(classes)[labels])), (1, 1)
    ).with_classes(classes)
    dataset = with_kin(dataset)
    result, predicted = (
        score([logits[:5], logits[5:]], dataset.splits["train"], "test", dataset, Task()),
        logits.argmax(1),
    )
    expected = metrics.precision_recall_fscore_support(labels, predicted, labels=range(3), zero_division=np.nan)
    np.testing.assert_allclose(
        np.array([(s.precision, s.recall, s.f1, s.count) for s in result.classes], float).T, expected
    )
    assert result.loss == pytest.approx(metrics.log_loss(labels, scipy.special.softmax(logits, 1), labels=range(3)))
    matrix = metrics.confusion_matrix(labels, predicted, labels=range(3))
    assert all(matrix[classes.index(a), classes.index(b)] == n for a, b, n in result.confusions)
    assert result.interval == pytest.approx(
        scipy.stats.binomtest(int(matrix.trace()), count).proportion_ci(method="wilson"), abs=1e-6
    )


@pytest.mark.parametrize("temperature", [0.4, 2.5])
def test_calibration_finds_the_true_temperature(temperature):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(20_000, 5)) * 2
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    assert fit_temperature(logits * temperature, labels) == pytest.approx(temperature, rel=0.03)


def test_a_small_perfect_split_does_not_make_the_model_certain():
    logits = np.eye(2)[[0, 1] * 4]
    assert scipy.special.softmax(logits[0] / fit_temperature(logits, logits.argmax(1)))[0] == pytest.approx(
        0.9, abs=1e-3
    )
