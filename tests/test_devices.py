"""What surrounds the step on a GPU, as far as it can be tested without one."""

import threading
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import SMALL, blobs

import nin
from nin import devices, kernels
from nin.data.augment_spec import DRAWS, Augmentation
from nin.models.card import Card
from nin.models.model import Model
from nin.models.spec import Architecture, Block, Pool
from nin.models.table import ARCHITECTURES, on_backbone
from nin.training import distributed, graph, loop, muon, path
from nin.training.distributed import Team
from nin.training.feed import Batch
from nin.training.plan import Plan
from nin.training.recipes import RECIPES
from nin.training.step import Step

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


def precision():
    return torch.backends.cudnn.conv.fp32_precision


def test_full_precision_lasts_until_the_last_thread_leaves():
    before, inside, may_leave = precision(), threading.Event(), threading.Event()

    def hold():
        with devices.full_precision(CUDA):
            inside.set()
            may_leave.wait()

    other = threading.Thread(target=hold)
    with devices.full_precision(CUDA):
        other.start()
        inside.wait()
    held = precision()
    may_leave.set()
    other.join()
    assert (held, precision()) == ("ieee", before) and before == "tf32"
    with devices.full_precision(CPU):
        assert precision() == before


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("repeatable", [False, True])
def test_a_gpu_run_sets_cudnn_up_and_puts_it_back(bf16, repeatable, monkeypatch):
    monkeypatch.setattr(torch.random, "fork_rng", lambda _: nullcontext())
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", repeatable)
    with path.computing_on(CUDA, bf16):
        assert precision() == ("tf32" if bf16 else "ieee") and torch.backends.cudnn.benchmark != repeatable
    assert precision() == "tf32" and not torch.backends.cudnn.benchmark


@pytest.mark.parametrize(("capability", "bf16"), [((7, 5), False), ((8, 0), True)])
def test_a_card_without_bfloat16_trains_in_float32(capability, bf16, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert path.trains_in_bf16(mock.Mock(recipe=RECIPES["fast"]), CUDA, None) == bf16


@pytest.mark.parametrize("name", ["fast", "finetune", "keras", "paper", "maxout"])
def test_the_step_never_reads_from_its_device(name, monkeypatch):
    """A tensor on the meta device has no values, so any read of one raises."""
    monkeypatch.setattr(muon, "_stacks", lambda _: True)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    everything = Augmentation(flip=True, shift=0.1, zoom=0.1, rotate=5, light=0.1, cutout=0.2)
    recipe = RECIPES[name].replace(batch_size=4, augmentation=everything)
    card = Card(
        architecture=ARCHITECTURES[recipe.arch], classes=tuple("0123456789"), preprocessing=recipe.preprocessing
    )
    with torch.device("meta"):
        model = Model(card, nin.create_model(recipe.arch)).to("meta")
        pixels, labels = torch.empty(4, 32, 32, 3, dtype=torch.uint8), torch.empty(4, dtype=torch.long)
        batch = Batch(pixels, labels, torch.empty(4, DRAWS), torch.empty(2))
    step = Step(model, Plan(card=card, recipe=recipe, seed=0, images=4, data=""), Team(pixels.device), bf16=False)
    step(batch)
    assert step.first_weight.grad.is_meta
    with pytest.raises(RuntimeError):
        step.tally[0].item()


@pytest.mark.parametrize("fails", [False, True])
def test_each_batch_is_stepped_once_whether_or_not_the_graph_is_captured(fails, monkeypatch, capsys):
    stepped, recorded, capturing = [], [], []

    @contextmanager
    def capture(*_, **__):
        capturing.append(True)
        yield
        capturing.clear()

    def step(batch):
        if not capturing:
            stepped.append(batch.labels.item())
        elif fails:
            capturing.clear()
            raise RuntimeError("operation not permitted when stream is capturing\nand more")
        else:
            recorded.append(batch)

    cuda = mock.MagicMock(graph=capture, stream=lambda _: nullcontext())
    cuda.CUDAGraph().replay = lambda: stepped.append(recorded[0].labels.item())
    monkeypatch.setattr(graph.torch, "cuda", cuda)
    advance = graph.Graphed(step)
    for number in range(7):
        advance(Batch(*[torch.tensor(number)] * 4))
    assert stepped == list(range(7)) and len(recorded) == (not fails)
    assert cuda.default_generators[0].graphsafe_set_state.called == fails
    assert capsys.readouterr().err.count("is capturing). Training goes on without one.") == fails


def test_each_rank_opens_only_its_own_gpu(monkeypatch):
    for name, value in {"WORLD_SIZE": "4", "RANK": "3", "LOCAL_RANK": "3"}.items():
        monkeypatch.setenv(name, value)
    fake = mock.MagicMock(device=torch.device)
    monkeypatch.setattr(devices, "torch", fake)
    monkeypatch.setattr(distributed, "torch", fake)
    monkeypatch.setattr(distributed, "dist", group := mock.MagicMock(is_initialized=lambda: False))
    group.rendezvous.return_value = iter([(None, 3, 4)])
    with distributed.joined(None) as team:
        assert [call.kwargs["device"] for call in fake.zeros.call_args_list] == [team.device]
    assert team.device == torch.device("cuda:3")
    assert group.init_process_group.call_args.kwargs["timeout"] > timedelta(hours=1)


@pytest.mark.filterwarnings("ignore:Grad strides")
def test_ranks_train_a_backbone_whose_own_head_never_runs():
    network = nin.create_model(on_backbone("mobilenetv3_small_050"), size=32)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        shared = Team(CPU, size=2).wrap(network)
        for _ in range(2):
            shared(torch.randn(2, 3, 32, 32)).sum().backward()
    finally:
        dist.destroy_process_group()
    assert network.body.backbone.net.conv_head.weight.grad is None and network.class_layer.weight.grad.any()


def test_ranks_on_plain_modules_draw_different_masks(monkeypatch):
    def draw(rank):
        loop._seed_dropout(mock.Mock(seed=0), 5, Team(CPU, rank, 2))
        return torch.rand(()).item()

    monkeypatch.setenv("NIN_KERNELS", "off")
    assert draw(0) == draw(0) != draw(1)


def test_padded_averages_take_the_safe_path_on_a_gpu():
    pool = Pool(kind="avg", padding=(1, 1))
    ours = nin.create_model(Architecture(name="a", blocks=(Block(window=3, widths=("classes",), pool=pool),)))
    adopted = torch.nn.Sequential(torch.nn.AvgPool2d(3, 1, 1))
    kernels.adopt(adopted)
    x = torch.randn(2, 4, 5, 5, requires_grad=True).contiguous(memory_format=torch.channels_last)
    with mock.patch.object(torch.Tensor, "is_cuda", True):
        assert ours.body.pool1(x).is_contiguous() and adopted(x).is_contiguous()
    assert not adopted(x).is_contiguous()


def test_the_switch_turns_the_cpus_kernels_off_too(monkeypatch):
    monkeypatch.setenv("NIN_KERNELS", "off")
    monkeypatch.setattr("nin.kernels.dispatch._cpu_step", None)
    assert nin.train(*blobs(12)[:2], arch=SMALL, epochs=1, device="cpu").classes == ("0", "1", "2")
