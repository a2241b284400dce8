"""Each layer against a loop-by-loop reading of its definition."""

import itertools

import numpy as np
import pytest
import scipy.linalg
import scipy.signal
import torch
from torch import nn

from nin import layers
from nin.layers import unshared


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def slid(function, x, window, stride, padding):
    """`function(patch)` at every position of every image."""
    x = np.pad(x.numpy(), [(0, 0), (0, 0), (padding, padding), (padding, padding)])
    rows, columns = (range(0, side - window + 1, stride) for side in x.shape[2:])
    values = [[[function(image[:, i : i + window, j : j + window]) for j in columns] for i in rows] for image in x]
    return np.moveaxis(np.array(values), 3, 1)


def array(tensor):
    return tensor.detach().numpy()


@pytest.mark.parametrize(("widths", "window", "stride"), [((4,), 3, 1), ((5, 4, 3), 5, 1), ((3, 2, 6, 2), 2, 2)])
def test_mlpconv_is_a_perceptron_on_each_patch(widths, window, stride):
    layer, x = layers.MLPConv2d(2, widths, window, stride).double(), torch.randn(2, 2, 5, 7).double()

    def perceptron(patch):
        values = patch.ravel()
        for conv in (m for m in layer.children() if isinstance(m, nn.Conv2d)):
            values = np.maximum(array(conv.weight.flatten(1)) @ values + array(conv.bias), 0)
        return values

    np.testing.assert_allclose(array(layer(x)), slid(perceptron, x, window, stride, window // 2), atol=1e-12)


def test_maxout_takes_the_largest_piece():
    conv, x = layers.MaxoutConv2d(2, 3, 3, pieces=4).double(), torch.randn(2, 2, 4, 5).double()
    dense = layers.MaxoutLinear(18, 3, pieces=4).double()

    def largest(layer, patch):
        weight, bias = array(layer.affine.weight.flatten(1)), array(layer.affine.bias)
        return [max(weight[4 * k + p] @ patch.ravel() + bias[4 * k + p] for p in range(4)) for k in range(3)]

    np.testing.assert_allclose(array(conv(x)), slid(lambda patch: largest(conv, patch), x, 3, 1, 1))
    rows = torch.randn(4, 18).double()
    np.testing.assert_allclose(array(dense(rows)), [largest(dense, row.numpy()) for row in rows])


def test_max_norm_shrinks_only_long_filters():
    layer = layers.MaxoutConv2d(2, 2, 3, pieces=2, max_norm=0.9)
    layer.affine.weight.data[:2] *= 10
    before = layer.affine.weight.detach().clone()
    layer.constrain()
    lengths = before.flatten(1).norm(dim=1)
    assert (lengths > 0.9).tolist() == [True, True, False, False]
    torch.testing.assert_close(layer.affine.weight, before * (0.9 / lengths).clamp(max=1)[:, None, None, None])


@pytest.mark.parametrize("piece", [1, 300, 1 << 22])
def test_unshared_has_a_perceptron_per_pair_of_maps(piece, monkeypatch):
    monkeypatch.setattr(unshared, "PIECE_VALUES", piece)
    layer, x = layers.UnsharedMLPConv2d(2, 3, 3, hidden=4).double(), torch.randn(3, 2, 4, 4).double()
    for bias in (layer.hidden_bias, layer.bias):
        nn.init.normal_(bias)
    w, a, v, b = map(array, (layer.hidden_weight, layer.hidden_bias, layer.weight, layer.bias))

    def outputs(patch):
        sums = b.copy()
        for k, c, h in itertools.product(range(3), range(2), range(4)):
            sums[k] += v[k, c, h] * max(w[k, c, h] @ patch[c].ravel() + a[k, c, h], 0)
        return np.maximum(sums, 0)

    np.testing.assert_allclose(array(layer(x)), slid(outputs, x, 3, 1, 1), atol=1e-12)


@pytest.mark.parametrize(
    ("make", "weights"),
    [
        (lambda: layers.MLPConv2d(32, (64,), 3), 18_432),
        (lambda: layers.MaxoutConv2d(32, 64, 3, pieces=5), 92_160),
        (lambda: layers.MLPConv2d(32, (16, 64), 3), 4_608 + 1_024),
        (lambda: layers.UnsharedMLPConv2d(32, 64, 3, hidden=16), 327_680),
    ],
)
def test_weight_counts(make, weights):
    assert sum(p.numel() for name, p in make().named_parameters() if name.endswith("weight")) == weights


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.MLPConv2d(2, (3, 2), 3),
        lambda: layers.MLPConv2d(2, (3, 2), 3, norm=nn.BatchNorm2d, pool=nn.MaxPool2d(2)),
        lambda: layers.MaxoutConv2d(2, 2, 3),
        lambda: layers.UnsharedMLPConv2d(2, 2, 3, hidden=2),
        lambda: layers.DenseHead(32, 2, (3,), pieces=2),
        layers.GlobalAveragePooling,
        layers.GlobalContrastNorm,
        layers.LocalContrastNorm,
    ],
)
def test_gradients(make):
    layer = make().double()
    for parameter in layer.parameters():  # zero biases would sit on the ReLU's kink
        nn.init.normal_(parameter)
    names, parameters = [name for name, _ in layer.named_parameters()], list(layer.parameters())

    def call(x, *values):
        return torch.func.functional_call(layer, dict(zip(names, values, strict=True)), x)

    assert torch.autograd.gradcheck(call, (torch.randn(2, 2, 4, 4).double().requires_grad_(), *parameters))


def test_global_average_pooling_is_a_block_diagonal_dense_layer():
    maps = torch.randn(2, 3, 4, 5)
    matrix = torch.block_diag(*[torch.full((20, 1), 1 / 20)] * 3)
    torch.testing.assert_close(layers.GlobalAveragePooling()(maps), maps.flatten(1) @ matrix)


@pytest.mark.parametrize(("shape", "bias"), [((25, 1, 1), True), ((3, 2, 4), False)])
def test_dense_becomes_a_convolution(shape, bias):
    x = torch.randn(10, *shape)
    dense = nn.Linear(x[0].numel(), 16, bias)
    torch.testing.assert_close(layers.dense_to_conv(dense, shape[1:])(x)[:, :, 0, 0], dense(x.flatten(1)))


def test_dense_head():
    head, x = layers.DenseHead(12, 2, (5,), dropout=0.5).eval(), torch.randn(4, 3, 2, 2)
    first, second = (layer.affine for layer in head.layers)
    torch.testing.assert_close(head(x), second(first(x.flatten(1)).relu()))


def test_global_contrast():
    x = torch.cat([torch.rand(2, 3, 5, 5) * 255, torch.full((1, 3, 5, 5), 77.7)])
    y = layers.GlobalContrastNorm()(x)
    for image, result in zip(x[:2], y, strict=False):
        torch.testing.assert_close(result, 55 * (image - image.mean()) / (image - image.mean()).norm())
    assert not y[2].any()


def test_zca_and_standardize_fit_across_batches():
    x = torch.randn(200, 2, 3, 3).cumsum(3) * 3 + 50
    zca, standardize = layers.ZCA((2, 3, 3)), layers.Standardize(2)
    zca.fit(x.split(64))
    standardize.fit(x.split(64))
    rows = x.flatten(1).double().numpy()
    matrix = np.linalg.inv(scipy.linalg.sqrtm(np.cov(rows.T, bias=True) + 0.1 * np.eye(18)))
    np.testing.assert_allclose(zca(x).flatten(1), (rows - rows.mean(0)) @ matrix, atol=1e-4)
    torch.testing.assert_close(standardize.mean, x.mean((0, 2, 3)))
    torch.testing.assert_close(standardize.deviation, x.std((0, 2, 3), correction=0), atol=1e-3, rtol=0)


def test_local_contrast():
    x = torch.randn(1, 2, 9, 11)
    gaussian = np.outer(*[scipy.signal.windows.gaussian(7, 2)] * 2)
    for plane, result in zip(x[0].numpy(), layers.LocalContrastNorm()(x)[0], strict=True):
        mean, square = (scipy.signal.convolve2d(v, gaussian / gaussian.sum(), "same") for v in (plane, plane**2))
        d = np.sqrt(square)
        np.testing.assert_allclose(result, (plane - mean) / np.maximum(d, max(d.mean(), 1e-4)), atol=1e-5)


def test_the_stem_whitens():
    x, stem = torch.randn(64, 3, 16, 16).cumsum(2), layers.WhiteningStem(3, 12, 2, 2)
    stem.fit(x)
    positive, negative = stem(x).permute(1, 0, 2, 3).flatten(1).chunk(2)
    signed = positive - negative
    torch.testing.assert_close(signed @ signed.T / signed.shape[1], torch.eye(12), atol=0.01, rtol=0)
    assert not any(p.requires_grad for p in stem.parameters())
