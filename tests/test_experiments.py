import numpy as np
import pytest
from helpers import blobs, cli
from PIL import Image

from nin.experiments.runner import passes
from nin.experiments.table import EXPERIMENTS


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


def test_only_the_mlpconv_feature_learns_the_ring(tmp_path):
    rows = cli("reproduce", "concept", "--scale", 0.3, "--out", tmp_path, "--json").json["rows"]
    linear, maxout, mlpconv = (row["errors"]["Test error"] for row in rows)
    assert mlpconv < 5 and min(linear, maxout) > 12
