"""The GPU's kernels against the plain modules. The self-check is passed over here, and has tests of its own."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gpu_helpers import CARD, DEVICE, INTERPRETED, is_fused, on_the_card, randomized
from helpers import SMALL, assert_near, noise, outputs, probabilities
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import nin
from nin import kernels
from nin.kernels.gpu import choose, forms, product
from nin.kernels.gpu.launch import Launcher
from nin.kernels.gpu.tape import Tape
from nin.layers import GlobalAveragePooling, MLPConv2d
from nin.models.table import ARCHITECTURES
from nin.training.recipes import RECIPES

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, from lanes that are masked off


@pytest.fixture(autouse=True, scope="module")
def _unchecked():
    with on_the_card() as patch:
        patch.setattr(choose, "_launcher", lambda *_: Launcher(CARD))
        if INTERPRETED:  # float32 then takes the kernels that bfloat16 takes on a card
            patch.setattr(Tape, "operand_bytes", 2)
        yield


class Stack(kernels.Chain):
    def __init__(self, *modules):
        super().__init__()
        for i, module in enumerate(modules):
            self.add_module(str(i), module)


def randn(*shape, seed=2):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def assert_gradients_near(ours, exact):
    """Each within 1e-4 of its norm. One that cancels, as a bias does under batch norm, is held to the largest's."""
    largest = max(truth.norm() for truth in exact)
    for found, truth in zip(ours, exact, strict=True):
        cancels = truth.norm() < 1e-6 * largest
        assert (found - truth).norm() <= 1e-4 * (largest if cancels else truth.norm())


def assert_as_plain(network, x):
    """The output, every gradient and the running statistics, against the plain modules in float64."""
    exact = copy.deepcopy(network).double()
    torch.manual_seed(1)
    ours = outputs(network, network, x)
    torch.manual_seed(1)
    with kernels.plain_modules():
        plain = outputs(exact, exact, x.double())
    assert is_fused(ours[0]) and not is_fused(plain[0])
    assert_near([ours[0], *network.buffers()], [plain[0], *exact.buffers()], 1e-4)
    assert_gradients_near(ours[1:], plain[1:])


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name != "maxout"])
def test_every_named_architecture(name):
    """Now and then, on one processor and not another, rounding switches a ReLU. A wrong kernel fails on both inputs."""
    shape = (2, ARCHITECTURES[name].channels, *{"nin-imagenet": (67, 75), "nin-detail": (36, 40)}.get(name, (13, 10)))
    try:
        assert_as_plain(randomized(nin.create_model(name)), randn(*shape, seed=3))
    except AssertionError:
        assert_as_plain(randomized(nin.create_model(name)), randn(*shape, seed=4))


@pytest.mark.parametrize("name", ["nin", "nin-tiny"])
def test_float32_leaves_its_wider_layers_to_cudnn(name, monkeypatch):
    monkeypatch.setattr(Tape, "operand_bytes", 8)
    assert_as_plain(randomized(nin.create_model(name)).eval(), randn(1, 3, 9, 12))


LINKS = {
    "1x1": lambda width: [nn.Conv2d(width, 24, 1), nn.ReLU()],
    "odd 1x1": lambda width: [nn.Conv2d(width, 5, 1, bias=False), nn.ReLU()],
    "linear 1x1": lambda width: [nn.Conv2d(width, 16, 1)],
    "3x3": lambda width: [nn.Conv2d(width, 8, 3, padding="same", bias=False)],
    "strided": lambda width: [nn.Conv2d(width, 16, (2, 3), (2, 1), (1, 2))],
    "wide": lambda width: [nn.Conv2d(width, 8, 7, padding=3), nn.ReLU()],
    "frozen": lambda width: [nn.Conv2d(width, 8, 1).requires_grad_(False)],
    "grouped": lambda width: [nn.Conv2d(width, width, 3, padding=1, groups=width)],
    "max": lambda width: [nn.MaxPool2d(3, 2, 1, ceil_mode=True)],
    "average": lambda width: [nn.AvgPool2d(2, ceil_mode=True)],
    "norm": lambda width: [nn.BatchNorm2d(width), nn.ReLU()],
    "settled norm": lambda width: [nn.BatchNorm2d(width).eval(), nn.ReLU()],
    "relu": lambda width: [nn.ReLU()],
    "dropout": lambda width: [nn.Dropout(0.3)],
    "tanh": lambda width: [nn.Tanh()],
}


@settings(max_examples=40)
@given(st.lists(st.sampled_from(list(LINKS)), max_size=5), st.sampled_from([1, 3, 8]), st.booleans(), st.booleans())
def test_any_chain_equals_its_modules(names, channels, normed, mean):
    modules = [nn.Conv2d(channels, 8, 3, padding=1), *LINKS["norm" if normed else "relu"](8)]
    for name in names:
        modules += LINKS[name]([m for m in modules if isinstance(m, nn.Conv2d)][-1].out_channels)
    if mean:
        modules.append(GlobalAveragePooling())
    assert_as_plain(randomized(Stack(*modules)), randn(3, channels, 7, 6))


sides = st.integers(1, 4).flatmap(lambda k: st.tuples(st.just(k), st.integers(1, 3), st.integers(0, k // 2)))


@settings(max_examples=25)
@given(sides, sides, st.booleans(), st.booleans(), st.sampled_from(["after", "inside", "after norm"]))
def test_any_pool(down, across, ceil, maximum, place):
    geometry = list(zip(down, across, strict=True))
    if maximum:
        pool = nn.MaxPool2d(*geometry, ceil_mode=ceil)
    else:
        pool = kernels.AvgPool2d(*geometry, ceil_mode=ceil, count_include_pad=False)
    norm, relu = nn.BatchNorm2d(6), nn.ReLU()
    rest = {"after": [relu, pool], "inside": [pool, norm, relu], "after norm": [norm, relu, pool, nn.Dropout()]}
    assert_as_plain(randomized(Stack(nn.Conv2d(2, 6, 1), *rest[place])), randn(3, 2, 7, 6))


@pytest.mark.parametrize("norm", [None, nn.BatchNorm2d])
@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
def test_every_launch_setting_gives_the_same(norm, capability, monkeypatch):
    class Each(Launcher):
        def run(self, task, choices, work):
            distinct = list(dict.fromkeys(choice.replace(programs=2) for choice in choices))
            longest.append(len(distinct))
            return super().run(task, distinct[turn % len(distinct) :] + distinct, work)

    monkeypatch.setattr(choose, "_launcher", lambda *_: Each(CARD._replace(capability=capability, processors=1)))
    turn, longest = 0, [1]
    while turn < max(longest):
        assert_as_plain(randomized(MLPConv2d(3, (8, 72), 3, norm=norm)), randn(2, 3, 9, 8))
        turn += 1
    assert turn > 2


def test_hidden_maps_stay_on_the_chip_when_nothing_is_learnt(monkeypatch):
    launches, launch = [], Launcher.launch
    monkeypatch.setattr(Launcher, "launch", lambda *a, **given: launches.append(given) or launch(*a, **given))
    block, x = randomized(MLPConv2d(3, (32, 24, 16), 3)), randn(2, 3, 9, 8)
    with torch.no_grad():
        y = block(x)
        with kernels.plain_modules():
            assert_near([y], [block(x)], 1e-5)
    _, chain = launches
    assert [result is not None for result in chain["RESULTS"]] == [False, False, True]


def test_a_card_with_little_shared_memory_gets_shorter_chains(monkeypatch):
    lengths, multiply = [], product.multiply
    monkeypatch.setattr(product, "multiply", lambda *given: lengths.append(len(given[1])) or multiply(*given))
    monkeypatch.setattr(Tape, "operand_bytes", 2)
    monkeypatch.setattr(choose, "_launcher", lambda *_: Launcher(CARD._replace(shared_bytes=8 << 10)))
    assert_as_plain(randomized(MLPConv2d(8, (32, 32, 64), 1)), randn(1, 8, 5, 5))
    assert lengths == [2, 1]


@pytest.fixture
def block():
    pool = nn.MaxPool2d(2, ceil_mode=True)
    return randomized(Stack(MLPConv2d(3, (16, 8), 3, norm=nn.BatchNorm2d, pool=pool), nn.Dropout(0.25)))


def seeded(function):
    def call(x):
        torch.manual_seed(1)
        return function(x)

    return call


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_autocast_and_the_memory_format(block, layout):
    x = randn(6, 3, 9, 7).to(memory_format=layout)
    dtype = torch.float16 if INTERPRETED else torch.bfloat16  # NumPy has no bfloat16
    with torch.autocast(DEVICE.type, dtype):
        y, by_x, *_ = ours = outputs(seeded(block), block, x)
    with kernels.plain_modules():
        plain = outputs(seeded(block), block, x)
    assert is_fused(y) and y.dtype == dtype and y.is_contiguous(memory_format=layout)
    assert {gradient.dtype for gradient in ours[1:]} == {torch.float32}
    assert_near([y], plain[:1], 0.02)
    assert_near([by_x], plain[1:2], 0.2)


def test_tf32_rounds_to_the_nearest(monkeypatch):
    monkeypatch.setattr("nin.kernels.gpu.describe._cudnn_rounds", lambda: True)
    layer = MLPConv2d(1, (1,), 1, bias=False).to(DEVICE)
    nn.init.ones_(layer.conv1.weight)
    x = 1 + torch.tensor([0.4, 0.6, torch.nan], device=DEVICE).view(3, 1, 1, 1) / 1024
    assert layer(x).flatten().tolist() == pytest.approx([1, 1 + 1 / 1024, torch.nan], abs=0, nan_ok=True)


def test_second_derivatives(block):
    def penalty(x):
        y = seeded(block)(x)
        fused.append(is_fused(y))
        return torch.autograd.grad(y.square().sum(), x, create_graph=True)[0]

    x, fused = randn(3, 3, 6, 6), []
    ours = outputs(penalty, block, x)
    with kernels.plain_modules():
        assert_gradients_near(ours, outputs(penalty, block, x))
    assert fused == [True, False] and block.get_submodule("0.norm1").num_batches_tracked == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_a_retained_graph(block, reentrant):
    x = randn(3, 3, 6, 6).requires_grad_()
    y = seeded(block)(x).square().sum()
    (first,), (again,) = torch.autograd.grad(y, x, retain_graph=True), torch.autograd.grad(y, x)
    torch.manual_seed(1)
    checkpoint(block, x, use_reentrant=reentrant).square().sum().backward()
    assert_near([again, x.grad], [first, first], 1e-6)


def test_a_weight_changed_before_the_backward_pass_is_noticed(block):
    y = block(randn(3, 3, 6, 6))
    with torch.no_grad():
        block.get_submodule("0.conv2").weight.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_frozen_layers_in_front_cost_no_backward_pass(monkeypatch):
    network = randomized(MLPConv2d(3, (8, 8, 8), 3))
    network.conv1.requires_grad_(False), network.conv2.requires_grad_(False)
    x, tasks, run = randn(2, 3, 5, 5), [], Launcher.run
    y = network(x)
    monkeypatch.setattr(Launcher, "run", lambda *given: tasks.append(given[1]) or run(*given))
    ours = torch.autograd.grad(y.sum(), list(network.conv3.parameters()))
    with kernels.plain_modules():
        assert_near(ours, torch.autograd.grad(network(x).sum(), list(network.conv3.parameters())), 1e-5)
    assert tasks and all(task.startswith("stage 2") for task in tasks)


@pytest.mark.parametrize("norm", [None, nn.BatchNorm2d])
def test_nan_is_not_swallowed(norm):
    x = randn(2, 3, 6, 6)
    x[0, 0, 0, 0] = torch.nan
    network = randomized(Stack(MLPConv2d(3, (8, 8), 3, norm=norm), nn.MaxPool2d(2), GlobalAveragePooling()))
    assert network(x)[0].isnan().all()


def test_variance_survives_a_large_mean():
    network = randomized(MLPConv2d(1, (8,), 1, norm=nn.BatchNorm2d))
    x, exact = randn(4, 1, 8, 8) + 1000, copy.deepcopy(network).double()
    assert_near([network(x)], [exact(x.double())], 1e-3)


def test_dropout_is_fair_and_draws_anew():
    network = Stack(nn.Conv2d(1, 64, 1), nn.ReLU(), nn.Dropout(0.2)).to(DEVICE)
    conv, x = network.get_submodule("0"), torch.ones(4, 1, 16, 16, device=DEVICE)
    nn.init.ones_(conv.weight), nn.init.zeros_(conv.bias)
    torch.manual_seed(0)
    y, again = network(x), network(x)
    assert is_fused(y) and y.unique().tolist() == [0, 1.25]
    dropped = (y == 0).float() - 0.2
    assert dropped.mean().abs() < 0.006
    for other in (*(dropped.roll(1, axis) for axis in range(4)), (again == 0).float() - 0.2):
        assert (dropped * other).mean().abs() < 0.003


def test_hooks_transforms_and_tracers_get_the_plain_modules(block, monkeypatch):
    x, seen = randn(4, 3, 6, 6), []
    expected = block.eval()(x)
    with monkeypatch.context() as patch:
        patch.setattr(Launcher, "launch", None)
        torch.testing.assert_close(torch.vmap(block)(x[None])[0], expected)
        torch.testing.assert_close(torch.compile(block, backend="eager", fullgraph=True)(x), expected)
        torch.testing.assert_close(make_fx(block)(2 * x)(x), expected)
    block.get_submodule("0.norm1").register_forward_hook(lambda *call: seen.append(call[2].shape))
    torch.testing.assert_close(block(x), expected)
    assert seen == [(4, 16, 3, 3)]


def test_offsets_past_32_bits_get_the_plain_modules(block, monkeypatch):
    conv = forms.Conv(3, 192, forms.Window(5, 5, above=2, beside=2), bias=True)
    form = forms.Form(conv=conv, pool=None, norm=False, measures=False, relu=True, drops=False, mean=False, width=192)
    most = 2**31 // (192 * 32 * 32)
    assert forms.takes([form], (most, 3, 32, 32)) and not forms.takes([form], (most + 1, 3, 32, 32))
    monkeypatch.setattr(forms, "_MOST_VALUES", 4 * 16 * 6 * 6)
    assert [is_fused(block(randn(count, 3, 6, 6))) for count in (4, 5)] == [True, False]


def test_what_the_plain_modules_refuse_is_refused_in_their_words(block):
    with pytest.raises(RuntimeError, match="channels"):
        block(randn(2, 4, 6, 6))
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        block(randn(1, 3, 2, 2))
    with pytest.raises(RuntimeError, match="type"):
        block(randn(2, 3, 6, 6).half())
    assert block.eval()(randn(0, 3, 6, 6)).shape == (0, 8, 3, 3)
    assert not is_fused(block.double()(randn(2, 3, 6, 6).double()))


@pytest.mark.parametrize("recipe", ["fast", "keras"])
def test_training_and_prediction_through_the_real_loop(recipe, small_toml, monkeypatch, capsys):
    # Noise, since in a flat patch rounding alone picks a pool's winner.
    x, y = np.stack([noise(seed, (9, 8)) for seed in range(8)]), np.arange(8) % 3
    options = {
        "recipe": RECIPES[recipe].replace(precision="float32", epochs=2, batch_size=4, val=0.0),
        "arch": SMALL if recipe == "fast" else small_toml,
        "device": str(DEVICE),
    }
    ours = nin.train(x, y, **options)
    answers = probabilities(ours, x)
    assert "Kernels: fused" in capsys.readouterr().err
    monkeypatch.setenv("NIN_KERNELS", "off")
    plain = nin.train(x, y, **options)
    assert "Kernels" not in capsys.readouterr().err
    assert_near(ours.module.state_dict().values(), plain.module.state_dict().values(), 1e-4)
    assert answers == pytest.approx(probabilities(plain, x), abs=1e-4)


def test_the_kernels_compile_for_real_cards():
    """A sample. `benchmarks/gpu_compile.py` with no arguments takes every network on every card."""
    script = Path(__file__).parents[1] / "benchmarks" / "gpu_compile.py"
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, script, "nin-tiny", "--cards", "86", "--modes", "train", "--first-choices"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "sm_86 nin-tiny train" in done.stdout, done.stdout + done.stderr
