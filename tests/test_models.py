import numpy as np
import pytest
import torch
from helpers import SMALL, untrained
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import nin
from nin.layers import GlobalAveragePooling, MLPConv2d
from nin.models.fold import folded
from nin.models.spec import Architecture, Block, Head, Pool
from nin.models.summary import find_grid
from nin.models.table import ARCHITECTURES, adapted


@pytest.mark.parametrize(
    ("name", "classes", "parameters"),
    [
        ("nin", 10, 966_986),
        ("nin", 100, 984_356),
        ("nin-bn", 10, 969_822),
        ("nin-caffe", 10, 966_986),
        ("nin-mnist", 10, 349_674),
        ("nin-svhn", 10, 1_986_026),
        ("nin-imagenet", 1000, 7_595_176),
    ],
)
def test_published_parameter_counts(name, classes, parameters):
    assert nin.summarize(nin.create_model(name, num_classes=classes)).parameters == parameters


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_named_network(name):
    net = nin.create_model(name).eval()
    spec, summary = net.architecture, nin.summarize(net)
    x = torch.randn(1, *summary.input)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        logits = net(x)
    assert logits.shape == (1, spec.classes)
    assert summary.macs == counter.get_total_flops() // 2
    assert summary.parameters == sum(layer.parameters for layer in summary.layers)
    if spec.has_maps:
        torch.testing.assert_close(net.confidence_maps(x).mean((2, 3)), logits)
    else:
        with pytest.raises(nin.InputError, match="dense head"):
            net.confidence_maps(x)


@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 6), st.sampled_from(["nin-fast", "nin-tiny"]))
def test_the_modern_networks_are_true_nins_at_any_size(height, width, channels, name):
    net = nin.create_model(name, 10, in_channels=channels, size=(height, width))
    _stem, *blocks = (module for module in net.body if not isinstance(module, torch.nn.MaxPool2d))
    assert all(isinstance(block, MLPConv2d) for block in blocks) and isinstance(net.head, GlobalAveragePooling)
    assert all(block.conv2.kernel_size == (1, 1) for block in blocks)
    summary = nin.summarize(net)
    assert summary.parameters <= 1_000_000 and summary.layers[-1].output == (10,)


@given(st.integers(1, 12), st.integers(1, 4), st.integers(1, 4), st.booleans(), st.sampled_from(["max", "avg"]))
def test_sizes_are_foreseen_as_pytorch_computes_them(side, window, stride, ceil, kind):
    pool = Pool(kind=kind, window=window, stride=stride, ceil=ceil)
    block = Block(window=1, widths=(2,), pool=pool)
    spec = Architecture(name="x", blocks=(block,), head=Head(kind="dense"), size=(side, 12))
    try:
        torch.nn.MaxPool2d(window, stride, ceil_mode=ceil)(torch.zeros(1, side, 12))
    except RuntimeError:
        with pytest.raises(nin.InputError, match="too small"):
            nin.create_model(spec)
    else:
        assert nin.create_model(spec)(torch.zeros(1, 3, side, 12)).shape == (1, 10)


@pytest.mark.parametrize("name", ["nin", "nin-fast", "nin-tiny", "nin-imagenet"])
def test_the_grid_is_where_a_cells_gradient_lies(name):
    """With positive weights and averaging in place of the maximum, the gradient covers the receptive field."""
    spec = ARCHITECTURES[name]
    blocks = [b.replace(widths=(1, "classes"), pool=b.pool and b.pool.replace(kind="avg")) for b in spec.blocks]
    side = 512 if name == "nin-imagenet" else 128
    net = nin.create_model(spec.replace(name="thin", blocks=tuple(blocks)), 1, size=side).eval().double()
    for parameter in net.parameters():
        parameter.data.fill_(0.1)
    x = torch.ones(1, 3, side, side).double().requires_grad_()
    maps = net.confidence_maps(x)
    cell = maps.shape[2] // 2
    maps[0, 0, cell, cell].backward()
    rows, grid = np.flatnonzero(x.grad[0, 0].sum(1)), find_grid(net)
    assert (rows[0] + rows[-1] + 1) / 2 == grid.offset[0] + cell * grid.stride
    assert len(rows) == grid.field


@pytest.mark.parametrize("negative", [False, True])
def test_folding_changes_no_output(negative):
    model = untrained(SMALL).module
    model.network.body.block1.norm1.weight.data[0] = -1 if negative else 1
    pixels = torch.randint(256, (2, 32, 32, 3), dtype=torch.uint8)
    simple = folded(model)
    assert sum(isinstance(m, torch.nn.BatchNorm2d) for m in simple.modules()) == negative
    torch.testing.assert_close(simple(pixels), model(pixels), atol=1e-4, rtol=1e-4)


def test_an_architecture_from_toml(small_toml, tmp_path):
    windows = tmp_path / "saved.toml"
    windows.write_text(small_toml.read_text(), encoding="utf-8-sig", newline="\r\n")
    for path in (small_toml, windows):
        assert nin.summarize(nin.create_model(path, 4)).parameters == 448 + 272 + 2320 + 68


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[[blocks]]\nwindow = 3\nwidths = [4]", "map per class"),
        ("[[blocks]]\nwindow = 3\nwidth = [4]", "unknown field `width`"),
        ("[[blocks]]\nwindow = 0\nwidths = ['classes']", "window"),
        ("[[blocks]]\nwindow = 3\nkind = 'maxout'\nwidths = [4, 'classes']", "takes 1 width"),
        ("blocks = [", "not TOML"),
        ("backbone = 'hf-hub:a/b'\n[[blocks]]\nwindow = 1\nwidths = ['classes']", "backbone"),
        ("[[blocks]]\nwindow = 63\nwidths = [16384]\n[[blocks]]\nwindow = 63\nwidths = [16384, 'classes']", "limit"),
    ],
)
def test_a_bad_architecture_is_named(tmp_path, text, cause):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(nin.InputError, match=cause):
        nin.create_model(tmp_path / "a.toml")


def test_larger_images_keep_the_maps_small():
    sides = [nin.summarize(nin.create_model("nin-fast", size=side)).layers[-2].output[1] for side in (16, 32, 64, 224)]
    assert all(6 <= side <= 8 for side in sides)
    assert adapted(ARCHITECTURES["nin"], (64, 64)).blocks == ARCHITECTURES["nin"].blocks
