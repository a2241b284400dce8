import pytest
import torch
from helpers import SMALL, blobs, probabilities

import nin
from nin.training import feed, loop

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("change", ["no graph", "streamed"])
@pytest.mark.parametrize("classic", [False, True])
def test_the_tuned_path_trains_as_the_plain_one_does(change, classic, small_toml, monkeypatch):
    x, y, _ = blobs(96)
    options = {"arch": small_toml if classic else SMALL, "epochs": 8, "batch_size": 16, "device": "cuda"}
    tuned = nin.train(x, y, **options)
    if change == "no graph":
        monkeypatch.setattr(loop, "_capturable", lambda plan: False)
    else:
        monkeypatch.setattr(feed, "_RESIDENT_PART", 0)
    losses = [[row["train_loss"] for row in model.history] for model in (tuned, nin.train(x, y, **options))]
    assert losses[0] == pytest.approx(losses[1], abs=0.03)
    assert tuned.evaluate(*blobs(30, seed=1)[:2]).accuracy > 0.9


def test_a_gpu_predicts_as_the_cpu_does(run):
    x = blobs(8)[0]
    assert probabilities(nin.load(run, "cuda"), x) == pytest.approx(probabilities(nin.load(run, "cpu"), x), abs=1e-4)
