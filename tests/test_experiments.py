from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import blobs, cli
from PIL import Image

import nin
from nin.experiments.runner import passes
from nin.experiments.table import EXPERIMENTS
from nin.training.initialize import start_weights


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    folder, (x, y, _) = tmp_path_factory.mktemp("reproduce"), blobs(18, (12, 12))
    np.savez(folder / "data.npz", x_train=x[:12], y_train=y[:12], x_test=x[12:], y_test=y[12:])
    return "--data", folder / "data.npz", "--out", folder, "--scale", 0.002


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_experiment_runs_shortened_and_says_so(name, options):
    result = cli("reproduce", name, *options, "--json").json
    assert [row["published"] for row in result["rows"]] == [arm.published for arm in EXPERIMENTS[name].arms]
    assert all(0 <= row["errors"]["Test error"] <= 100 for row in result["rows"])
    assert "Shortened" in result["notes"][0] and Image.open(result["plot"]).width > 500


@pytest.mark.parametrize("length", [0.004, 0.78, 1.04, 1.42, 2.5, 3.12, 9.5, 260])
def test_a_shortened_arm_runs_its_share_and_not_a_rounded_one(length):
    epochs, part = passes(length)
    assert epochs * part == pytest.approx(length, rel=0.05) and epochs - length < 1 and part <= 1


def test_finished_arms_are_kept_and_shared(options):
    cli("reproduce", "cifar10", *options)
    outcome = cli("reproduce", "maps", *options)
    assert "finished already" in outcome.err and "10.41" in outcome.out and "Shortened" in outcome.out


@pytest.mark.parametrize("arm", EXPERIMENTS["heads"].arms, ids=lambda arm: arm.name)
def test_no_head_starts_with_a_step_large_enough_to_kill_it(arm):
    torch.manual_seed(0)
    network = nin.create_model(arm.arch or arm.recipe.arch)
    start_weights(network, arm.recipe.init)
    torch.nn.functional.cross_entropy(network(0.3 * torch.randn(10, 3, 32, 32)), torch.arange(10)).backward()
    assert torch.nn.utils.get_total_norm([p.grad for p in network.parameters()]) < 8


def test_a_failed_arm_is_reported_with_advice_that_the_command_takes(tmp_path, monkeypatch):
    good, bad = EXPERIMENTS["concept"].arms[::2]
    bad = replace(bad, recipe=bad.recipe.replace(optimizer="sgd", lr=1e9))
    monkeypatch.setitem(EXPERIMENTS, "concept", replace(EXPERIMENTS["concept"], arms=(bad, good)))
    result = cli("reproduce", "concept", "--scale", 0.05, "--out", tmp_path, "--json").json
    assert [bool(row["errors"]) for row in result["rows"]] == [False, True]
    assert "another --seed" in result["notes"][-1] and "--lr" not in result["notes"][-1]


def test_only_the_mlpconv_feature_learns_the_ring(tmp_path):
    rows = cli("reproduce", "concept", "--scale", 0.3, "--out", tmp_path, "--json").json["rows"]
    linear, maxout, mlpconv = (row["errors"]["Test error"] for row in rows)
    assert mlpconv < 5 and min(linear, maxout) > 12
