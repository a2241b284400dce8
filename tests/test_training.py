import json
import math
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import COLOURS, SMALL, blobs, cli, probabilities, save, write_blobs
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import nin
from nin.data.augment_batch import augment
from nin.data.augment_spec import Augmentation
from nin.models.spec import Architecture, Block, Head
from nin.models.table import ARCHITECTURES
from nin.training import muon, path
from nin.training.initialize import start_weights
from nin.training.optimizer import Optimizer
from nin.training.plan import completed
from nin.training.recipe import value_at
from nin.training.recipes import RECIPES, find_recipe


def first_logits(recipe):
    torch.manual_seed(0)
    network = nin.create_model(recipe.arch)
    start_weights(network, recipe.init)
    return network(0.3 * torch.randn(8, network.architecture.channels, *network.architecture.size))


def settings(run):
    return json.loads((run / "settings.json").read_text())["plan"]


def test_a_run_learns_and_keeps_its_records(run, photos):
    model = nin.load(run)
    result = model.evaluate(photos)
    assert (result.split, result.count, result.accuracy) == ("val", 30, 1)
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [row["epoch"] for row in rows] == [1, 2, 3, 4, 5, 6] and rows[-1]["train_loss"] < rows[0]["train_loss"]
    logged = EventAccumulator(str(run)).Reload().Scalars("accuracy/val")
    assert [event.value for event in logged] == pytest.approx([row["val_accuracy"] for row in rows])
    assert model.card.temperature < 1  # label smoothing left it too timid
    assert model.card.architecture.size == (24, 40) and not settings(run)["recipe"]["augmentation"]["flip"]


def test_the_defaults_learn_from_arrays_and_leave_the_generator_alone():
    x, y, _ = blobs(60)
    state = torch.get_rng_state()
    model = nin.train(x, np.array(list(COLOURS))[y], epochs=5, batch_size=16)
    assert torch.equal(state, torch.get_rng_state()) and model.card.architecture.name == "nin-fast"
    assert [p.label for p in model.predict(blobs(6, seed=1)[0])] == list(COLOURS) * 2


def test_the_seed_fixes_the_result_and_the_test_split_does_not_touch_it():
    (x, y, _), (other, _, _) = blobs(30), blobs(30, seed=1)
    data = [((x, y), (x[:3], y[:3])), ((x, y), (other, y[::-1])), (x, y)]
    first, again, reseeded = (nin.train(d, arch=SMALL, epochs=2, seed=s) for d, s in zip(data, (0, 0, 1), strict=True))
    assert (probabilities(first, x) == probabilities(again, x)).all()
    assert (probabilities(first, x) != probabilities(reseeded, x)).any()


@pytest.mark.parametrize(
    ("labels", "batch"), [([0, 1] * 32 + [0], 64), ([0, 1, 2] * 4, None), ([0] * 9 + [1], None), ([0, 1], None)]
)
def test_awkward_counts(labels, batch):
    x = blobs(len(labels))[0]
    model = nin.train(x, labels, arch=SMALL, epochs=2, batch_size=batch, val=0 if batch else None)
    assert len(model.classes) == len(set(labels))
    assert model.evaluate(blobs(len(labels), seed=5)[0], labels).count == len(labels)


@pytest.mark.parametrize("shape", [(1, 1, 3), (5, 9, 1), (8, 8, 5)])
def test_any_size_and_channel_count(shape):
    x = np.random.default_rng(0).integers(256, size=(8, *shape), dtype=np.uint8)
    assert len(nin.train(x, [0, 1] * 4, arch="nin-tiny", epochs=1).predict(x)) == 8


def test_a_small_class_is_learnt(tmp_path):
    x, y, _ = blobs(400, classes=2)
    keep = (y == 0) | (np.arange(400) < 20)
    model = nin.train(x[keep], y[keep], arch=SMALL, epochs=5, out=tmp_path)
    assert settings(tmp_path)["recipe"]["balance"]
    assert model.evaluate(*blobs(40, classes=2, seed=1)[:2]).classes[1].recall == 1


def test_handedness_and_evidence_at_the_far_end_survive():
    x, y = np.random.default_rng(0).integers(60, size=(120, 10, 100), dtype=np.uint8), np.arange(120) % 2
    wedge = np.triu(np.full((8, 8), 255))
    x[y == 0, 1:9, 88:96], x[y == 1, 1:9, 88:96] = wedge, wedge[:, ::-1]
    assert nin.train(x, y, arch=SMALL, epochs=12, batch_size=16).evaluate(x, y).accuracy == 1


def test_twelve_bit_images_keep_their_rule_in_the_model(tmp_path):
    for i, image in enumerate(blobs(30, classes=2)[0]):
        save(tmp_path / "data" / "ab"[i % 2] / f"{i}.png", image[..., 1].astype(np.uint16) * 16)
    nin.train(tmp_path / "data", out=tmp_path / "run", arch=SMALL, epochs=20)
    model = nin.load(tmp_path / "run")
    assert model.card.value_range == (0, 4095)
    assert [p.label for p in model.predict(tmp_path / "data")] == ["a"] * 15 + ["b"] * 15


def test_bfloat16(monkeypatch):
    monkeypatch.setattr(path, "has_bf16", lambda *_: True)
    x, y, _ = blobs(48)
    assert nin.train(x, y, arch=SMALL, epochs=6, batch_size=16).evaluate(*blobs(30, seed=1)[:2]).accuracy > 0.9


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_runs_on_its_own_network(name):
    x, y, _ = blobs(6)
    model = nin.train(x, y, recipe=name, epochs=1, batch_size=6, val=0)
    assert model.card.architecture.name == RECIPES[name].arch and math.isfinite(model.history[0]["train_loss"])


def test_the_default_recipe_trains_a_classic_network(small_toml):
    x, y, _ = blobs(90)
    assert nin.train(x, y, arch=small_toml, epochs=12, batch_size=16).evaluate(*blobs(30, seed=1)[:2]).accuracy > 0.9


@pytest.mark.parametrize(("lr", "message"), [(30, r"collapsed in epoch 1.*ln\(3\)"), (1e9, "collapsed|diverged")])
def test_a_dead_run_is_explained_and_not_saved(tmp_path, small_toml, lr, message):
    x, y, _ = blobs(120)
    with pytest.raises(nin.TrainingError, match=message):
        nin.train(x, y, out=tmp_path, recipe="keras", arch=small_toml, batch_size=4, lr=lr)
    assert not (tmp_path / "model.safetensors").exists()


def test_a_run_that_ends_on_the_plateau_is_not_saved_even_by_resuming(tmp_path, small_toml):
    x, y, _ = blobs(100)
    for _ in range(2):
        with pytest.raises(nin.TrainingError, match="every image nearly the same answer"):
            nin.train(x, y, out=tmp_path, recipe="keras", arch=small_toml, batch_size=4, epochs=4, lr=1e-6, resume=True)
        assert not (tmp_path / "model.safetensors").exists()


def test_a_class_whose_map_has_died_is_named(tmp_path, small_toml, capsys):
    x, y, _ = blobs(100)
    model = nin.train(x, y, arch=small_toml, batch_size=16, epochs=12)
    for shift in (0, 1e3):
        model.module.network.class_layer.bias.data[1] -= shift
        model.save(start := tmp_path / f"{shift}.safetensors")
        nin.train(x, y, init=start, recipe="keras", batch_size=4, epochs=4, lr=0.003)
        assert ("died for 1 of 3 classes, so their maps are blank: 1." in capsys.readouterr().err) == bool(shift)


@pytest.mark.parametrize(("recipe", "alive"), [("paper-mnist", True), ("paper-cifar100", True), ("paper", False)])
def test_every_class_map_starts_alive_thanks_to_its_bias(recipe, alive):
    assert bool((first_logits(RECIPES[recipe]) > 0.5).all()) == alive


@pytest.mark.parametrize("name", [name for name in RECIPES if name.startswith(("paper", "keras"))])
def test_the_image_reaches_the_logits_from_the_first_step(name):
    """With a spread of a few millionths, weight decay shrinks the signal faster than the gradient grows it."""
    assert first_logits(RECIPES[name]).std(0).max() > 5e-5


def test_a_loss_that_is_not_finite_is_caught():
    linear = Architecture(
        name="linear", blocks=(Block(window=1, widths=(4,), linear_output=True),) * 3, head=Head(kind="dense")
    )
    with pytest.raises(nin.TrainingError, match="diverged in epoch 1"):
        nin.train(*blobs(60)[:2], recipe="keras", arch=linear, batch_size=4, lr=1e6)


def test_fine_tuning_keeps_the_body_and_takes_new_classes(run, tmp_path):
    data = write_blobs(tmp_path, 24, names=("sky", "grass"), size=(24, 40), seed=3)
    old, barely = nin.load(run, "cpu"), nin.train(data, init=run, epochs=1, lr=1e-9, device="cpu")
    torch.testing.assert_close(barely.network.body.block1.conv1.weight, old.network.body.block1.conv1.weight)
    tuned = nin.train(data, init=run, epochs=15)
    assert [p.label for p in tuned.predict(blobs(4, (24, 40), 9, 2)[0])] == ["sky", "grass"] * 2


def test_a_backbone_model_is_an_ordinary_model(tmp_path, monkeypatch):
    import timm

    real, asked = timm.create_model, []

    def offline(name, pretrained=False, **options):
        asked.append(pretrained)
        return real(name, **options)

    monkeypatch.setattr(timm, "create_model", offline)
    x, y, _ = blobs(12)
    trained = nin.train(x, y, backbone="test_resnet.r160_in1k", size=64, epochs=1, out=tmp_path)
    loaded = nin.load(tmp_path)
    assert asked.count(True) == 1 and (probabilities(loaded, x) == probabilities(trained, x)).all()
    assert loaded.predict(x[0])[0].maps.shape == (3, 2, 2) and loaded.card.grid.stride == 32


def test_a_recipe_from_toml(tmp_path, photos, small_toml):
    (tmp_path / "mine.toml").write_text('base = "keras"\nepochs = 1\nlr = 0.01\n')
    assert (
        cli("train", photos, "--out", tmp_path / "run", "--recipe", tmp_path / "mine.toml", "--arch", small_toml).code
        == 0
    )
    recipe = settings(tmp_path / "run")["recipe"]
    assert (recipe["name"], recipe["lr"], recipe["weight_decay"]) == ("mine", 0.01, 2e-4)


@pytest.mark.parametrize(
    ("name", "rates"),
    [
        ("keras", {0: 0.08, 80.99: 0.08, 81: 0.01, 122: 0.001}),
        ("paper", {199.9: 0.1, 200: 0.01, 230: 0.001}),
        ("maxout", {250: 0.17 * 0.505}),
    ],
)
def test_published_schedules(name, rates):
    recipe = find_recipe(name)
    assert {e: recipe.lr * value_at(recipe.schedule, e / recipe.epochs) for e in rates} == pytest.approx(rates)


def test_a_dense_head_leaves_the_bodys_rates_as_they_were(small_toml):
    pooled = nin.create_model(small_toml)
    nets = pooled, nin.create_model(pooled.architecture.replace(head=Head(kind="dense")))
    groups = (Optimizer(net, RECIPES["paper"]).groups for net in nets)
    before, after = ({name: rule.factor for rule, named in g.items() for name in named} for g in groups)
    assert {name: after.pop(name) for name in before} == before and sorted(after.values()) == [0.1, 0.2]


@pytest.mark.parametrize("name", ["keras", "paper", "finetune"])
def test_sgd_and_adam_match_pytorchs(name, small_toml):
    recipe = RECIPES[name].replace(weight_decay=0.1)
    nets = [nin.create_model(small_toml) for _ in range(2)]
    nets[1].load_state_dict(nets[0].state_dict())
    groups = [
        {
            "params": [p],
            "lr": 0.01 * (recipe.bias_lr if p.ndim == 1 else 1) * (recipe.class_lr if "block2.conv2" in key else 1),
            "weight_decay": 0.1 * (p.ndim > 1),
        }
        for key, p in nets[1].named_parameters()
    ]
    ours = Optimizer(nets[0], recipe)
    theirs = (
        torch.optim.AdamW(groups, betas=(0.8, 0.95))
        if name == "finetune"
        else torch.optim.SGD(groups, momentum=0.9, nesterov=recipe.nesterov)
    )
    for _ in range(4):
        for a, b in zip(*(net.parameters() for net in nets), strict=True):
            a.grad = b.grad = torch.randn_like(a) + 3
        ours.step(torch.tensor(0.01), torch.tensor(0.9))
        theirs.step()
    torch.testing.assert_close(nets[0].state_dict(), nets[1].state_dict())


def test_the_maxout_recipe_holds_its_norms():
    net = nin.create_model("maxout", size=16)
    start_weights(net, RECIPES["maxout"].init)
    assert net.body.block1.affine.weight.abs().max() <= 0.005
    for parameter in net.parameters():
        parameter.grad = torch.ones_like(parameter)
    Optimizer(net, RECIPES["maxout"]).step(torch.tensor(10.0), torch.tensor(0.5))
    assert net.body.block1.affine.weight.flatten(1).norm(dim=1).max().item() == pytest.approx(0.9, abs=1e-4)


@pytest.mark.parametrize(("stacked", "bf16"), [(False, False), (True, False), (True, True)])
@given(st.lists(st.tuples(st.integers(1, 12), st.integers(1, 30)), min_size=1, max_size=4))
def test_muon_applies_its_polynomial_to_the_singular_values(stacked, bf16, shapes):
    torch.manual_seed(0)
    matrices = [torch.randn(shape) for shape in shapes]
    with mock.patch.object(muon, "_stacks", return_value=stacked):
        results = muon.orthogonalized(matrices, bf16)
    for matrix, result in zip(matrices, results, strict=True):
        u, s, vt = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
        for _ in range(4):
            s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
        torch.testing.assert_close(result.double(), u * s @ vt, atol=0.1 if bf16 else 2e-3, rtol=0)


def augmented(spec, x, turn=None):
    turn = np.zeros(len(x), bool) if turn is None else turn
    return augment(x, torch.from_numpy(spec.draw(np.random.default_rng(0), turn, x.shape[2:])), spec)


def test_whole_pixel_shifts_are_crops_of_the_padded_image():
    x = torch.randn(1, 2, 16, 32)
    padded = torch.nn.functional.pad(x[0], (4, 4, 2, 2))
    crops = torch.stack([padded[:, i : i + 16, j : j + 32] for i in range(5) for j in range(9)])
    distances = torch.cdist(
        augmented(Augmentation(shift=0.125), x.expand(600, -1, -1, -1)).flatten(1), crops.flatten(1), torch.inf
    )
    assert distances.min(1).values.max() < 1e-4 and len(distances.argmin(1).unique()) == 45


def test_resizing_while_augmenting_is_bilinear():
    x, spec = torch.randn(3, 2, 16, 32), Augmentation()
    draws = torch.from_numpy(spec.draw(np.random.default_rng(0), np.zeros(3, bool), (16, 32)))
    expected = torch.nn.functional.interpolate(x, (10, 20), mode="bilinear")
    torch.testing.assert_close(augment(x, draws, spec, (10, 20)), expected, atol=1e-4, rtol=0)


def test_sprint_sees_small_images_for_its_first_half(monkeypatch):
    sizes = []
    monkeypatch.setattr("nin.training.step.augment", lambda *given: sizes.append(given[-1]) or augment(*given))
    nin.train(*blobs(24, (32, 48))[:2], recipe="sprint", arch=SMALL, val=0, epochs=2, batch_size=8, device="cpu")
    assert sizes == [(20, 30)] * 3 + [(32, 48)] * 3


def test_a_network_of_one_size_cannot_sprint():
    with pytest.raises(nin.InputError, match="one size only"):
        nin.train(*blobs(24)[:2], recipe="sprint", arch="maxout")


def test_quick_is_a_fifth_of_the_default_length(tmp_path):
    nin.train(*blobs(48)[:2], recipe="quick", arch=SMALL, val=0, out=tmp_path / "run")
    assert settings(tmp_path / "run")["recipe"]["epochs"] == 20  # of the 100 that so few images get
    assert nin.load(tmp_path / "run").evaluate(*blobs(30, seed=1)[:2]).accuracy > 0.9


@pytest.mark.parametrize(("images", "batch"), [(50_000, 1024), (30_000, 512), (2_000, 64), (300, 32)])
def test_best_enlarges_its_batch_only_where_epochs_stay_long(images, batch):
    split = mock.MagicMock(__len__=lambda _: images, strata=lambda: np.arange(images) % 2)
    dataset = mock.Mock(to_learn=split)
    dataset.name = "cifar10"
    recipe = completed(RECIPES["best"], ARCHITECTURES["nin-best"], dataset, None, False)
    assert (recipe.batch_size, recipe.epochs) == (batch, 200)
    assert recipe.augmentation.shift == 4 / 32 and recipe.augmentation.cutout and recipe.augmentation.flip


def test_best_has_under_a_million_parameters_on_both_cifars():
    assert nin.summarize(nin.create_model("nin-best", 100)).parameters <= 1_000_000


def test_fractional_shifts_mirrors_and_cutout():
    ramp = torch.arange(32.0).expand(500, 1, 32, 32)
    moved = augmented(Augmentation(shift=0.125, whole_pixels=False), ramp)[:, 0, 16, 16] - 16
    assert 3.9 < moved.abs().max() <= 4 and (moved - moved.round()).abs().mean() > 0.2
    flipped = augmented(Augmentation(flip=True, alternate_flips=True), ramp[:2], np.array([True, False]))
    torch.testing.assert_close(flipped, torch.stack([ramp[0].flip(2), ramp[0]]))
    assert (augmented(Augmentation(cutout=0.25), ramp + 1) == 0).sum((1, 2, 3)).median() == 64
