"""What is present: against a background, or as several labels."""

import json
import signal

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import COLOURS, SMALL, blobs, cli, noise, probabilities, save, untrained, write_files
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp
from sklearn import metrics
from test_resume import assert_identical, at_step
from test_tables import write_parquet

import nin
from nin.data.dataset import load
from nin.data.sources import open_source
from nin.models import table
from nin.models.spec import Architecture, Block
from nin.tasks.metrics import Curve
from nin.tasks.task import Task
from nin.tasks.thresholds import fit_thresholds
from nin.training import choice
from nin.training.aim import aimed_grid

NAMES = list(COLOURS)


def spotted(count, seed, most):
    """Noise with up to `most` small squares. Returns the images, and each square's (x, y) by its colour."""
    rng = np.random.default_rng(seed)
    images, places = rng.integers(90, 150, (count, 32, 32, 3), dtype=np.uint8), []
    for i, image in enumerate(images):
        places.append({})
        for name, band in zip(rng.permutation(NAMES)[: i % (most + 1)], rng.permutation(3), strict=False):
            x, y = rng.integers(28), 10 * band + rng.integers(7)
            image[y : y + 4, x : x + 4] = COLOURS[name]
            places[-1][str(name)] = (x + 2, y + 2)
    return images, places


def single(places):
    return [next(iter(found), "OK") for found in places]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    x, places = spotted(240, 0, 1)
    options = {"arch": SMALL, "epochs": 10, "batch_size": 16, "val": 0.2}
    against = nin.train(x, single(places), out=tmp_path_factory.mktemp("background"), recall=1, **options)
    x, places = spotted(240, 0, 3)
    several = nin.train(x, [list(found) for found in places], multi_label=True, **options)
    return {1: against, 3: several}


@pytest.mark.parametrize("most", [1, 3])
def test_what_is_present_is_named_and_pointed_at(models, most):
    x, places = spotted(40, 1, most)
    predictions = models[most].predict(x)
    assert np.mean([set(p.labels) == set(found) for p, found in zip(predictions, places, strict=True)]) >= 0.9
    for p, found in zip(predictions, places, strict=True):
        np.testing.assert_allclose(p.logits, logsumexp(p.maps, (1, 2)) - np.log(p.maps[0].size), atol=1e-4)
        for name in NAMES:
            peak, box = p.locate(name)
            assert (box is None) == (name not in p.labels)
            if name in found:
                assert np.abs(np.subtract(peak, found[name])).max() <= 4


def test_the_backgrounds_map_is_zero_and_an_absent_class_is_cold(models):
    x, places = spotted(2, 1, 1)
    nothing, something = models[1].predict(x)
    assert models[1].classes[0] == nothing.label == "OK" and not something.maps[0].any() and nothing.box is None
    warmth = [np.asarray(p.overlay(*places[1]))[..., 0].max() for p in (nothing, something)]
    assert warmth[0] < 128 < 180 < warmth[1]


@pytest.mark.parametrize("most", [1, 3])
def test_the_onnx_file_agrees_and_keeps_the_operating_point(models, most, tmp_path):
    model, (x, places) = models[most], spotted(24, 2, most)
    model.export(tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    np.testing.assert_allclose(session.run(["probabilities"], {"images": x})[0], probabilities(model, x), atol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["thresholds"]) == list(model.card.task.thresholds)
    assert [p.labels for p in nin.load(tmp_path / "m.onnx").predict(x)] == [p.labels for p in model.predict(x)]
    labels = single(places) if most == 1 else [list(found) for found in places]
    assert model.export(tmp_path / "q.onnx", int8=True, data=(x, labels))["agreement"] > 0.8


def test_the_figures_match_scikit_learn(models):
    x, places = spotted(60, 3, 3)
    truth = np.array([[name in found for name in NAMES] for found in places])
    truth[:9] = ~truth[:9]
    result, scores = models[3].evaluate(x, truth), probabilities(models[3], x)
    assert result.mean_average_precision == pytest.approx(metrics.average_precision_score(truth, scores))
    assert result.auc == pytest.approx(metrics.roc_auc_score(truth, scores))
    assert result.accuracy == metrics.accuracy_score(truth, result.predicted)
    assert result.misses == metrics.multilabel_confusion_matrix(truth, result.predicted)[:, 1, 0].sum()
    assert [s.f1 for s in result.classes] == pytest.approx(metrics.f1_score(truth, result.predicted, average=None))


@given(st.integers(0, 1000), st.floats(0.05, 1))
def test_curves_with_ties_and_the_highest_threshold_for_a_recall(seed, recall):
    rng = np.random.default_rng(seed)
    scores, present = rng.integers(1, 12, 40) / 12, np.arange(40) % 3 == 0
    curve = Curve.of(scores, present)
    assert curve.auc() == pytest.approx(metrics.roc_auc_score(present, scores))
    assert curve.average_precision() == pytest.approx(metrics.average_precision_score(present, scores))
    both = np.column_stack([1 - scores, scores])
    task = fit_thresholds(Task(kind="background", background=0), both, present.astype(int), recall)
    flagged = task.decide(both) == 1
    assert flagged[present].mean() >= recall - 1e-9 > (scores > scores[flagged].min())[present].mean()


@pytest.mark.parametrize(
    ("names", "options", "background"),
    [
        ("Good bad", [], 0),
        ("crack no_defect", [], 1),
        ("bad good", ["--no-background"], None),
        ("bad good ok", [], None),
        ("a b", ["--background", "a"], 0),
    ],
)
def test_the_background_is_found_or_named(tmp_path, names, options, background):
    write_files(tmp_path / "data", *(f"{name}/{i}.png" for name in names.split() for i in range(4)))
    outcome = cli("train", tmp_path / "data", "--out", tmp_path / "run", "--arch", "nin-tiny", "--epochs", 1, *options)
    assert nin.load(tmp_path / "run").card.task.background == background
    assert ("as the background" in outcome.err) == (background is not None)


def test_options_that_cannot_be_met_are_refused():
    x, y, _ = blobs(12)
    for options, cause in (
        ({"recall": 0.9}, "--background CLASS"),
        ({"background": "7"}, "Unknown class"),
        ({"background": "0", "recall": 0.9, "val": 0}, "there are none"),
        ({"background": "0", "arch": "maxout", "size": 32}, "must end in an mlpconv"),
    ):
        with pytest.raises(nin.InputError, match=cause):
            nin.train(x, y, **{"arch": SMALL} | options)


@pytest.mark.parametrize(
    "text",
    [
        "image,tags\na,cat dog\nb,dog\nc,",
        "image,tags\na,cat|dog\nb,dog\nc,",
        'image,label\na,"cat, dog"\nb,dog\nc,',
        "image,label\na,\"['cat', 'dog']\"\nb,['dog']\nc,[]",
        "image,cat,dog\na,1,1\nb,0,1\nc,0,0",
        "image,label\na,cat\nb,dog\na,dog\nc,",
        '{"file": "a", "labels": ["cat", "dog"]}\n{"file": "b", "labels": ["dog"]}\n{"file": "c", "labels": []}',
    ],
)
def test_several_labels_from_a_table(tmp_path, text):
    write_files(tmp_path, "a.png", "b.png", "c.png")
    (path := tmp_path / ("t.jsonl" if "{" in text else "t.csv")).write_text(text)
    found = nin.inspect(path, multi_label=True)
    assert (found.splits, found.images) == ({"train": {"cat": 1, "dog": 2}}, {"train": 3})


def test_several_labels_from_folders_and_parquet(tmp_path):
    for name, seed in (("cat/a", 0), ("dog/a", 0), ("dog/b", 1), ("none/c", 2)):
        save(tmp_path / f"folders/{name}.png", noise(seed))
    found = nin.inspect(tmp_path / "folders", multi_label=True)
    assert (found.splits, found.images) == ({"train": {"cat": 1, "dog": 2, "none": 1}}, {"train": 3})
    model = nin.train(tmp_path / "folders", multi_label=True, arch=SMALL, epochs=1)
    assert (model.classes, model.evaluate(tmp_path / "folders").count) == (("cat", "dog"), 3)
    write_parquet(tmp_path / "p.parquet", 2, {"label": ["big cat", "dog"]}, label=[[0, 1], []])
    assert nin.inspect(tmp_path / "p.parquet", multi_label=True).splits == {"train": {"big cat": 1, "dog": 1}}
    assert "--multi-label" in cli("inspect", tmp_path / "p.parquet").err


def test_the_commands_on_several_labels(models, tmp_path):
    model, (x, places) = models[3].save(tmp_path / "m.safetensors"), spotted(8, 1, 3)
    rows = [f"{save(tmp_path / f'in/{i}.png', x[i])},{';'.join(found)}" for i, found in enumerate(places)]
    (tmp_path / "t.csv").write_text("\n".join(["path,labels", *rows]))
    assert [line["labels"] for line in cli("predict", model, tmp_path / "in", "--json").lines] == list(
        map(sorted, places)
    )
    explained = cli("explain", model, tmp_path / "in/0.png", "--out", tmp_path / "maps", "--json").json
    assert explained["box"] is None and len(explained["peak"]) == 2
    assert cli("eval", model, tmp_path / "t.csv", "--json").json["mean_average_precision"] == 1


@pytest.mark.parametrize("frozen", [False, True])
def test_such_a_run_resumes_exactly_and_a_frozen_backbone_runs_once(tmp_path, monkeypatch, frozen):
    x, places = spotted(24, 0, 3)
    options = {"arch": SMALL}
    if frozen:
        import timm

        real = timm.create_model
        monkeypatch.setattr(timm, "create_model", lambda name, pretrained=False, **rest: real(name, **rest))
        tiny = table._DINO_FOR_DETAIL.replace(backbone="test_vit.r160_in1k", taps=(0, 1))
        monkeypatch.setattr(table, "_DINO_FOR_DETAIL", tiny)
        monkeypatch.setattr("nin.training.plan.PATCH", 16)
        options = {"backbone": "auto", "size": 48}
    data = x, [list(found) for found in places]
    whole = nin.train(data, out=tmp_path / "whole", multi_label=True, epochs=3, batch_size=8, **options)
    at_step(monkeypatch, 3, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        nin.train(data, out=tmp_path / "broken", multi_label=True, epochs=3, batch_size=8, **options)
    nin.train(data, out=tmp_path / "broken", resume=True)
    assert_identical(tmp_path / "broken", tmp_path / "whole")
    assert whole.evaluate(data).loss == pytest.approx(whole.history[-1]["val_loss"], rel=0.05)
    if frozen:
        assert whole.card.grid.offset == (8, 8) and whole.predict(x[0])[0].maps.shape == (3, 3, 3)


@pytest.mark.parametrize(
    ("side", "trials", "network"),
    [
        (48, [], "nin-fast"),
        (128, [0.7, 0.55], "nin-detail"),
        (128, [0.97, 0.93], "nin-detail"),
        (128, [0.99, 0.7], "nin-fast"),
    ],
)
def test_the_network_is_chosen_and_the_reason_given(monkeypatch, capsys, side, trials, network):
    waiting = list(trials)
    monkeypatch.setattr(choice, "_trial", lambda *_: choice.Trial(waiting.pop(0)))
    model = nin.train(blobs(8, (side, side))[0], ["ok", "dent"] * 4, epochs=1)
    assert model.card.architecture.name == network and not waiting
    assert f"Network: {network} on whole images" in (said := capsys.readouterr().err) and ", since " in said


@pytest.mark.parametrize("handed", [False, True])
def test_faults_are_mirrored_unless_the_mirror_image_is_the_fault(monkeypatch, capsys, handed):
    monkeypatch.setattr(choice, "_SMALLEST_SIDE", 16)
    monkeypatch.setattr(choice, "_CLEAR_LEAD", 1)
    x = np.random.default_rng(0).integers(90, 110, (96, 16, 16), dtype=np.uint8)
    x[::2, 4:12, 4:6] = x[::2, 10:12, 4:12] = 250
    if handed:
        x[1::2, 4:12, 10:12] = x[1::2, 10:12, 4:12] = 250
    nin.train(x, ["wrong", "ok"] * 48, epochs=9, val=0.25)
    assert ("no mirror" if handed else "mirror both ways") in capsys.readouterr().err


def test_the_grid_moves_to_where_the_cells_really_look():
    block = Block(window=9, stride=8, widths=("classes",), linear_output=True)
    model = untrained(Architecture(name="skewed", blocks=(block,), channels=1, classes=2)).module
    with torch.no_grad():
        model.network.class_layer.weight.zero_()[:, :, 4 + 3, 4 - 2] = 1
    x = np.full((8, 32, 32), 100, np.uint8)
    x[:, 16 + 3, 8 - 2] = 255
    images = load(open_source((x, np.arange(8) % 2)), (32, 32)).splits["train"]
    assert model.card.grid.offset == (0.5, 0.5)
    assert aimed_grid(model, images, torch.device("cpu")).offset == pytest.approx((3.5, -1.5), abs=1)
