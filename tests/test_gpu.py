"""What only a real GPU can show."""

import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from helpers import SMALL, assert_near, blobs, outputs, probabilities

import nin
from nin import kernels
from nin.models.spec import Architecture, Block, Pool
from nin.training import feed, loop
from nin.training.recipes import RECIPES
from nin.training.step import Step

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

X, Y, _ = blobs(96)


def train(**options):
    return nin.train(X, Y, **{"arch": SMALL, "epochs": 8, "batch_size": 16, "device": "cuda"} | options)


def losses(model):
    return [row["train_loss"] for row in model.history]


@pytest.fixture
def always_fused(monkeypatch):
    """The kernels are checked for their results, but need not win on so small a network."""
    monkeypatch.setenv("NIN_KERNELS", "on")
    monkeypatch.setattr("nin.kernels.gpu.check._slowness", lambda *_, **__: None)


@pytest.mark.parametrize("change", ["no graph", "streamed"])
@pytest.mark.parametrize("classic", [False, True])
def test_the_tuned_path_trains_as_the_plain_one_does(change, classic, small_toml, monkeypatch):
    arch = small_toml if classic else SMALL
    tuned = train(arch=arch)
    if change == "no graph":
        monkeypatch.setattr(loop, "_capturable", lambda plan: False)
    else:
        monkeypatch.setattr(feed, "_RESIDENT_PART", 0)
    assert losses(tuned) == pytest.approx(losses(train(arch=arch)), abs=0.03)
    assert tuned.evaluate(*blobs(30, seed=1)[:2]).accuracy > 0.9


@pytest.mark.parametrize("classic", [False, True])
def test_the_kernels_train_in_a_graph_as_they_do_outside(classic, small_toml, always_fused, monkeypatch, capsys):
    arch = small_toml if classic else SMALL
    graphed = train(arch=arch)
    said = capsys.readouterr().err
    assert "Kernels: fused" in said and "could not be captured" not in said
    monkeypatch.setattr(loop, "_capturable", lambda plan: False)
    assert losses(graphed) == pytest.approx(losses(train(arch=arch)), abs=0.03)
    assert graphed.evaluate(*blobs(30, seed=1)[:2]).accuracy > 0.9


@pytest.mark.parametrize("name", ["nin", "nin-bn", "nin-caffe", "nin-fast"])
def test_the_self_check_finds_the_kernels_right_in_bfloat16(name, always_fused):
    job = kernels.Job()
    with kernels.working_on(job), torch.autocast("cuda", torch.bfloat16):
        nin.create_model(name).cuda()(torch.randn(64, 3, 32, 32, device="cuda"))
    assert job.fused


def test_each_replay_of_a_graph_draws_a_new_mask(small_toml, always_fused):
    network, x = nin.create_model(small_toml).cuda(), torch.randn(16, 3, 32, 32, device="cuda")
    job, graph = kernels.Job(graphed=True), torch.cuda.CUDAGraph()
    with kernels.working_on(job), torch.no_grad():
        network.features(x)
        with torch.cuda.graph(graph):
            y = network.features(x)
    graph.replay()
    first = y.clone()
    graph.replay()
    assert job.fused and not torch.equal(first, y)


@pytest.mark.parametrize("recipe", ["finetune", "paper", "maxout"])
def test_adam_zca_and_maxout_go_in_a_graph_as_on_the_cpu(recipe):
    """Dropout's masks differ between the devices, so the losses agree only roughly."""
    options = {"recipe": RECIPES[recipe].replace(precision="float32"), "arch": None, "epochs": 2, "val": 0}
    assert losses(train(**options)) == pytest.approx(losses(train(**options, device="cpu")), abs=0.15)


@pytest.mark.parametrize("fused", [False, True])
def test_ctrl_c_stops_at_once_and_the_run_resumes(fused, tmp_path, small_toml, request, monkeypatch, capsys):
    if fused:
        request.getfixturevalue("always_fused")
    whole, seed = train(arch=small_toml), loop._seed_dropout

    def interrupting(plan, done, team):
        if done == 13:
            signal.raise_signal(signal.SIGINT)
        seed(plan, done, team)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "_seed_dropout", interrupting)
        train(arch=small_toml, out=tmp_path)
    assert "Stopped at step 14 " in capsys.readouterr().err
    assert losses(train(arch=small_toml, out=tmp_path, resume=True)) == pytest.approx(losses(whole), abs=0.03)


def test_a_gpu_predicts_as_the_cpu_does(run, always_fused, monkeypatch):
    expected = pytest.approx(probabilities(nin.load(run, "cpu"), X[:8]), abs=1e-4)
    for switch in "on", "off":
        monkeypatch.setenv("NIN_KERNELS", switch)
        assert probabilities(nin.load(run, "cuda"), X[:8]) == expected


def test_a_padded_average_has_the_cpus_gradient():
    pool = Pool(kind="avg", window=2, stride=1, padding=(1, 1))
    network = nin.create_model(Architecture(name="a", blocks=(Block(window=1, widths=("classes",), pool=pool),)))
    x = torch.randn(2, 3, 5, 5, dtype=torch.float64).contiguous(memory_format=torch.channels_last)
    on_cpu = outputs(network.double().features, network, x)
    on_gpu = outputs(network.cuda().features, network, x.cuda())
    assert_near([tensor.cpu() for tensor in on_gpu], on_cpu, 1e-9)


def test_one_nccl_rank_gives_the_gradients_of_no_rank(always_fused):
    network, x = nin.create_model(SMALL).cuda(), torch.randn(16, 3, 32, 32, device="cuda")
    learning = [weight for weight in network.parameters() if weight.requires_grad]
    alone = torch.autograd.grad(network(x).square().sum(), learning)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        shared = torch.nn.parallel.DistributedDataParallel(network)
        shared(x).square().sum().backward()
        assert_near([weight.grad for weight in learning], alone, 1e-3)
    finally:
        dist.destroy_process_group()


def test_torchrun(photos, small_toml, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = ["--nproc-per-node", "gpu", "-m", "nin", "train", photos, "--arch", small_toml, "--epochs", "12"]
    subprocess.run([*torchrun, *command, "--out", tmp_path], check=True)
    assert nin.load(tmp_path).evaluate(photos).accuracy > 0.9


def _train_though_the_capture_fails():
    step = Step.__call__
    Step.__call__ = lambda self, batch: (step(self, batch), self.tally[0].item())  # a graph cannot hold a read
    arch = SMALL.replace(input_dropout=0.1)  # which needs the generator to be usable afterwards
    assert train(arch=arch).evaluate(*blobs(30, seed=1)[:2]).accuracy > 0.9


def test_training_goes_on_if_the_capture_fails(request):
    """In a process of its own, since PyTorch's allocator never forgets a capture that failed."""
    code = "import test_gpu; test_gpu._train_though_the_capture_fails()"
    done = subprocess.run([sys.executable, "-c", code], cwd=request.path.parent, capture_output=True, text=True)
    assert done.returncode == 0 and "Training goes on without one" in done.stderr, done.stderr
