"""`--backbone auto` for ordinary classes, on a tiny transformer with random weights."""

import numpy as np
import pytest
import timm
import torch
from helpers import blobs, cli, probabilities, write_blobs, write_files
from sklearn.linear_model import Ridge

import nin
from nin.models import table
from nin.models.backbone import AttendingBackbone
from nin.training import ridge
from nin.training.teacher import Teacher

TINY = "test_vit.r160_in1k"


def test_a_cell_counts_for_as_much_as_the_class_token_attends_to_it():
    torch.manual_seed(0)
    backbone, seen = AttendingBackbone(TINY, 3, (48, 64), taps=(0, 2)).eval(), []
    attention = backbone.net.blocks[2].attn
    attention.qkv.weight.mul_(10)
    attention.fused_attn = False
    attention.attn_drop.register_forward_hook(lambda _, __, weights: seen.append(weights[:, :, 0, 1:]))
    weights = backbone._tokens_and_weights(torch.randn(2, 3, 48, 64))[1]
    expected = (seen[0] / seen[0].sum(2, keepdim=True)).mean(1) * 12
    torch.testing.assert_close(weights[..., 0], expected)
    assert expected.std() > 0.1


def test_the_ridge_is_scikit_learns():
    rng = np.random.default_rng(0)
    features, targets, weights = rng.normal(size=(30, 8)), np.eye(3)[np.arange(30) % 3], rng.uniform(0.5, 2, 30)
    spread = np.average(np.square(features - np.average(features, 0, weights)).sum(1), weights=weights)
    solutions = ridge._solutions(ridge.Examples(*map(torch.from_numpy, (features, targets, weights[:, None]))))
    for strength, solution in zip(ridge._STRENGTHS, solutions, strict=True):
        expected = Ridge(strength * spread).fit(features, targets, weights).predict(features)
        np.testing.assert_allclose(solution(torch.from_numpy(features)), expected, atol=1e-6)


def test_folds_keep_groups_whole_and_share_out_each_class():
    units, labels = np.arange(120) // 2, np.arange(120) // 40
    folds = ridge._folds(units, labels)
    assert (folds[::2] == folds[1::2]).all()
    assert all(np.bincount(labels[folds == fold]).tolist() == [4, 4, 4] for fold in range(10))


def test_it_is_one_ordinary_model_with_exact_maps_and_a_cross_validated_figure(tmp_path, monkeypatch, capsys):
    real = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained=False, **rest: real(name, **rest))
    monkeypatch.setattr(
        table, "_DINO_FOR_OBJECTS", table._DINO_FOR_OBJECTS.replace(backbone=TINY, taps=(0, 1), size=(64, 64))
    )
    for module in ("training.plan", "models.backbone", "models.spec"):
        monkeypatch.setattr(f"nin.{module}.PATCH", 16)
    monkeypatch.setattr("nin.training.plan.FEWEST_PATCHES", 1)
    x, y, _ = blobs(60)
    nin.train(x, y, backbone="auto", out=tmp_path / "run")
    figure = capsys.readouterr().err.partition("Cross-validation: ")[2]
    assert float(figure.partition("% on the 54 training images")[0]) > 90
    model = nin.load(tmp_path / "run")
    assert model.evaluate(*blobs(30, seed=1)[:2]).accuracy > 0.9
    (prediction,) = model.predict(x[0])
    assert prediction.maps.shape == (3, 4, 4) and (model.card.architecture.size, model.card.grid.stride) == (
        (16, 16),
        4,
    )
    assert prediction.logits == pytest.approx(prediction.maps.mean((1, 2)), abs=1e-4)
    monkeypatch.setattr("nin.training.teacher.cell_budget", lambda device: 1)
    monkeypatch.setattr("nin.training.teacher.FEWEST_PATCHES", 3)
    hurried = Teacher(tmp_path / "run", None, torch.device("cpu"))._quick(1000).predict(x[:9])
    assert hurried[0].maps.shape == (3, 3, 3) and [p.label for p in hurried] == ["0", "1", "2"] * 3
    model.export(tmp_path / "m.onnx")
    np.testing.assert_allclose(
        probabilities(nin.load(tmp_path / "m.onnx"), x[:3]), probabilities(model, x[:3]), atol=1e-4
    )


@pytest.mark.parametrize("learnable", [False, True])
def test_a_poor_run_on_few_images_ends_with_the_command_for_a_backbone(learnable, small_toml, tmp_path):
    data = tmp_path / "my photos"
    if learnable:
        write_blobs(data, 60)
    else:
        write_files(data, *(f"{'abc'[i % 3]}/{i}.png" for i in range(60)))
    options = ["--arch", small_toml, "--epochs", 20, "--val", 0.3]
    last = cli("train", data, "--out", tmp_path / "run", *options).err.splitlines()[-1]
    assert last.endswith(f"nin train '{data}' --backbone auto --out {tmp_path / 'run'}-pretrained") != learnable
