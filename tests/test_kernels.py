"""The fast paths against the plain modules."""

import copy
from functools import partial

import numba
import numpy as np
import pytest
import torch
from helpers import assert_near, outputs
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from nin import kernels
from nin.kernels import dispatch
from nin.kernels.cpu import arrays, fourier, product, stage, threads
from nin.kernels.cpu import chain as stages
from nin.layers import MLPConv2d

pytestmark = pytest.mark.skipif(not threads.AVAILABLE, reason="this PyTorch has no OpenMP entry point")


@pytest.fixture(autouse=True, scope="module")
def _at_any_size():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "MIN_VALUES", 1)
        patch.setattr(stages, "_PIXELS_PER_WIDTH", 0)
        patch.setattr(stage, "_CHUNK_BYTES", 1 << 16)
        patch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
        before = torch.get_num_threads()
        torch.set_num_threads(2)  # so that work is shared out
        yield
        torch.set_num_threads(before)


shapes = st.tuples(st.integers(1, 9), st.integers(1, 21), st.integers(1, 21))


@given(shapes, st.sampled_from([1, 3, 5]), st.sampled_from([8, 24]), st.sampled_from([8, 40]), st.booleans())
def test_convolution(shape, window, inputs, width, bias):
    torch.manual_seed(0)
    conv, x = (
        nn.Conv2d(inputs, width, window, padding=window // 2, bias=bias),
        torch.randn(shape[0], inputs, *shape[1:]),
    )
    ours = outputs(lambda v: kernels.run([conv], v.contiguous(memory_format=torch.channels_last)), conv, x)
    assert "Convolution" not in str(ours[0].grad_fn)
    exact = copy.deepcopy(conv).double()
    assert_near(ours, outputs(exact, exact, x.double()), 2e-5)


windows = st.integers(1, 8).flatmap(lambda k: st.tuples(st.just(k), st.integers(0, k - 1), st.integers(0, 9)))


@given(windows, windows, st.integers(1, 5), st.booleans())
def test_fourier_convolution(down, across, count, bias):
    torch.manual_seed(0)
    window, padding, spare = np.array([down, across]).T
    conv = nn.Conv2d(3, 5, tuple(window.tolist()), padding=tuple(padding.tolist()), bias=bias)
    x, exact = torch.randn(count, 3, *(window - padding + spare)), copy.deepcopy(conv).double()
    assert_near(outputs(partial(fourier.convolve, conv), conv, x), outputs(exact, exact, x.double()), 2e-5)


@pytest.mark.parametrize(("count", "side", "taken"), [(32, 12, True), (1, 12, False), (2, 64, False)])
@pytest.mark.parametrize("bf16", [False, True])
def test_fourier_runs_only_where_it_saves_work(monkeypatch, count, side, taken, bf16):
    calls, convolve = [], fourier.convolve
    monkeypatch.setattr(fourier, "convolve", lambda *given: calls.append(1) or convolve(*given))
    conv, x = nn.Conv2d(96, 128, 8, padding=3), torch.randn(count, 96, side, side)
    with torch.no_grad():
        with torch.autocast("cpu", enabled=bf16):
            y = kernels.run([conv], x)
        assert (bool(calls), y.dtype) == (taken, torch.bfloat16 if bf16 else torch.float32)
        assert_near([y], [conv(x)], 1e-2 if bf16 else 2e-5)


@given(shapes, st.integers(1, 70), st.booleans(), st.sampled_from([torch.float32, torch.bfloat16]))
def test_norm_relu(shape, channels, training, dtype):
    torch.manual_seed(0)
    fused = nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU()).train(training)
    for tensor in (fused[0].weight, fused[0].bias):
        nn.init.normal_(tensor)
    exact, x = copy.deepcopy(fused).double(), (torch.randn(shape[0] + 3, channels, *shape[1:]) + 2).to(dtype)
    ours = outputs(lambda v: kernels.run(list(fused), v), fused, x)
    assert ours[0].dtype == dtype
    assert_near(ours, outputs(exact, exact, x.double()), 1e-4 if dtype == torch.float32 else 2e-2)
    assert_near(fused.buffers(), exact.buffers(), 1e-5)


@given(shapes, st.sampled_from([1, 3, 5]), st.sampled_from([8, 24, 32]), st.sampled_from([8, 40]), st.booleans())
def test_convolution_in_bfloat16(shape, window, inputs, width, bias):
    torch.manual_seed(0)
    conv, x = nn.Conv2d(inputs, width, window, padding="same", bias=bias), torch.randn(shape[0], inputs, *shape[1:])
    with torch.autocast("cpu"):
        ours = outputs(lambda v: kernels.run([conv], v), conv, x)
    assert ours[0].dtype == torch.bfloat16
    exact = copy.deepcopy(conv).double()
    assert_near(ours, outputs(exact, exact, x.double()), 0.05 if window == 3 else 0.015)


@pytest.mark.parametrize("features", ["+avx2", "+avx512f", arrays.features()], ids=["avx2", "avx512", "this one"])
def test_products_as_each_processor_runs_them(features, monkeypatch):
    monkeypatch.setattr(product, "features", lambda: features)
    multiply, transposed = (
        numba.njit(f"void({kind}[:, :, :], {kind}[:, :, :], f4[:, :, :], b1)")(function.__wrapped__)
        for function, kind in ((product.product, "f4"), (product.transposed_product, "u2"))
    )
    torch.manual_seed(0)
    for rows, depth, columns in [(8, 1, 8), (16, 601, 120), (40, 5, 376), (96, 24, 64)]:
        a, b = (torch.randn(3, depth, side).bfloat16() for side in (rows, columns))
        c = torch.randn(3, rows + 1, columns + 8).numpy()
        expected, part = c.astype(float), c[:, :rows, :columns]
        expected[:, :rows, :columns] = 3 * (a.double().mT @ b.double()).numpy()
        for add in (False, True):
            multiply(a.float().mT.numpy(), b.float().numpy(), part, add)
        transposed(arrays.array(a), arrays.array(b), part, True)
        np.testing.assert_allclose(c, expected, atol=1e-3)


LINKS = {
    "1x1": lambda: nn.Conv2d(8, 8, 1),
    "3x3": lambda: nn.Conv2d(8, 8, 3, padding=1, bias=False),
    "5x5": lambda: nn.Conv2d(8, 8, 5, padding=2),
    "frozen": lambda: nn.Conv2d(8, 8, 3, padding=1).requires_grad_(False),
    "2x2": lambda: nn.Conv2d(8, 8, 2, padding=1),
    "pool": lambda: nn.MaxPool2d(2, ceil_mode=True),
    "overlapping pool": lambda: nn.MaxPool2d((3, 2), (2, 1), (1, 0), ceil_mode=True),
    "norm": lambda: nn.Sequential(nn.BatchNorm2d(8), nn.ReLU()),
    "settled norm": lambda: nn.Sequential(nn.BatchNorm2d(8).eval(), nn.ReLU()),
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "block": lambda: MLPConv2d(8, (16, 8), 3, norm=nn.BatchNorm2d),
}


@settings(max_examples=150)
@given(st.lists(st.sampled_from(list(LINKS)), min_size=1, max_size=5), st.integers(6, 40), st.booleans())
def test_any_chain_equals_its_modules(names, count, input_needs_grad):
    torch.manual_seed(0)
    links = [LINKS[name]() for name in names]
    chain = nn.Sequential(*(m for link in links for m in (link if type(link) is nn.Sequential else [link])))
    exact = copy.deepcopy(chain).double()

    def gradient_error(x):
        results, gradients = [], []
        for function, module, start in (partial(kernels.run, list(chain)), chain, x), (exact, exact, x.double()):
            y = function(start.requires_grad_(input_needs_grad) * 1)
            wanted = [t for t in (start, *module.parameters()) if t.requires_grad]
            found = torch.autograd.grad(y.sin().sum(), wanted) if wanted else [y]
            gradients.append(torch.cat([g.flatten() for g in found]))
            results.append([y, *module.buffers()])
        assert_near(*results, 2e-5)
        return (gradients[0] - gradients[1]).norm() / (gradients[1].norm() + 1e-3)

    # Rounding can switch a ReLU or a pooling winner for one input, but hardly for all of them.
    assert any(gradient_error(torch.randn(count, 8, 11, 14)) < 1e-3 for _ in range(5))


def test_an_adopted_network_computes_the_same():
    torch.manual_seed(0)
    plain = nn.Sequential(
        nn.Conv2d(8, 16, 3, padding=1), nn.Conv2d(16, 8, 3, 2), nn.Conv2d(8, 8, 5, padding=2, bias=False)
    )
    adopted, x = copy.deepcopy(plain), torch.randn(3, 8, 9, 12)
    kernels.adopt(adopted)
    ours = outputs(adopted, adopted, x)
    assert "Stage" in str(ours[0].grad_fn)
    assert_near(ours, outputs(plain, plain, x), 2e-5)


def test_variance_survives_a_large_mean():
    modules, x = [nn.BatchNorm2d(8), nn.ReLU()], torch.randn(16, 8, 32, 32) + 1000
    assert_near([kernels.run(modules, x)], [nn.BatchNorm2d(8).double()(x.double()).relu()], 1e-3)


def test_nan_is_not_swallowed():
    x = torch.randn(4, 8, 4, 4)
    x[0, 0, 0, 0] = torch.nan
    assert kernels.run([nn.MaxPool2d(2), nn.BatchNorm2d(8), nn.ReLU()], x)[:, 0].isnan().all()


def test_dropout_is_fair_and_its_gradient_has_the_same_mask():
    x = torch.ones(64, 16, 16, 16)
    y, grad = outputs(lambda v: kernels.run([nn.Dropout(0.2)], v), nn.Identity(), x, x)
    assert torch.equal(y, grad) and y.unique().tolist() == [0, 1.25]
    dropped = (y == 0).float() - 0.2
    assert dropped.mean().abs() < 0.004
    for axis in range(4):
        assert (dropped * dropped.roll(1, axis)).mean().abs() < 0.002
    assert not torch.equal(y, kernels.run([nn.Dropout(0.2)], x))


def test_dropout_masks_a_share_as_it_would_the_whole():
    def dropped(x, first):
        torch.manual_seed(0)
        with kernels.batch_share(first):
            return kernels.run([nn.Dropout()], x)

    x = torch.randn(7, 3, 5, 5)
    assert torch.equal(dropped(x, 0), torch.cat([dropped(x[:3], 0), dropped(x[3:], 3)]))


@pytest.fixture
def block():
    torch.manual_seed(0)
    return MLPConv2d(8, (16, 8), 3, norm=nn.BatchNorm2d, bias=False, pool=nn.MaxPool2d(2, ceil_mode=True))


@pytest.mark.parametrize("autocast", [False, True])
def test_a_block_equals_its_plain_modules_and_keeps_the_memory_format(block, autocast):
    x = torch.randn(5, 8, 9, 7)
    with torch.autocast("cpu", enabled=autocast):
        ours = outputs(block, block, x)
        with kernels.plain_modules():
            plain = outputs(block, block, x)
    assert ours[0].is_contiguous() and ours[0].dtype == plain[0].dtype
    assert_near(ours, plain, 0.1 if autocast else 1e-4)


def test_second_derivatives(block):
    def penalty(x):
        return torch.autograd.grad(block(x).square().sum(), x, create_graph=True)[0]

    x = torch.randn(3, 8, 6, 6)
    ours = outputs(penalty, block, x)
    with kernels.plain_modules():
        assert_near(ours, outputs(penalty, block, x), 1e-3)


def test_hooks_transforms_and_tracers_get_the_plain_modules(block):
    x, seen = torch.randn(4, 8, 6, 6), []
    expected = block.eval()(x)
    torch.testing.assert_close(torch.vmap(block)(x[None])[0], expected)
    torch.testing.assert_close(torch.compile(block, backend="eager", fullgraph=True)(x), expected)
    block.norm1.register_forward_hook(lambda *call: seen.append(call[2].shape))
    torch.testing.assert_close(block(x), expected)
    assert seen == [(4, 16, 3, 3)]


def test_spread_covers_the_range_and_passes_errors_on():
    assert [i for share in threads.spread(lambda s: range(7)[s], 7) for i in share] == list(range(7))
    with pytest.raises(ZeroDivisionError):
        threads.spread(lambda s: 1 / 0, 4)
