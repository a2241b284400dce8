import json
import pickle
import subprocess
import sys
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from helpers import SMALL, blobs, cli, noise, probabilities, save, untrained
from hypothesis import given
from hypothesis import strategies as st

import nin
from nin.formats import onnx as onnx_format
from nin.formats.int8 import Quantizer
from nin.models.spec import Block, Head
from nin.models.table import ARCHITECTURES, on_backbone

UNSHARED = SMALL.replace(name="unshared", blocks=(Block(kind="unshared", window=3, widths=(2, 4)), SMALL.blocks[1]))
MODELS = {name: (spec, "standardize") for name, spec in ARCHITECTURES.items()} | {
    "paper": (ARCHITECTURES["nin-caffe"].replace(size=(12, 15)), "gcn-zca"),
    "local-contrast": (SMALL, "local-contrast"),
    "unshared": (UNSHARED, "scale"),
    "backbone": (on_backbone("test_resnet").replace(size=(64, 96)), "standardize"),
}


@pytest.fixture(scope="module")
def exported(run, tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "m.onnx"
    assert cli("export", run, path).code == 0
    return path


@pytest.mark.parametrize("name", MODELS)
def test_onnx_matches_pytorch_from_the_same_files(name, tmp_path):
    model = untrained(*MODELS[name], temperature=0.7)
    paths = [save(tmp_path / f"{i}.jpg", image) for i, image in enumerate(blobs(3, (50, 70))[0])]
    model.export(tmp_path / "m.onnx")
    twin = nin.load(tmp_path / "m.onnx")
    np.testing.assert_allclose(probabilities(twin, paths), probabilities(model, paths), atol=1e-4, rtol=0)
    ours, theirs = (m.predict(paths[0])[0] for m in (model, twin))
    assert (ours.maps is None and theirs.maps is None) or np.allclose(ours.maps, theirs.maps, atol=1e-3, rtol=1e-3)
    np.testing.assert_allclose(twin.embed(paths), model.embed(paths), atol=1e-3, rtol=1e-3)
    assert b"ceil_mode" not in (tmp_path / "m.onnx").read_bytes()


def test_the_class_layer_turns_the_embedding_into_the_logits(run):
    model, x = nin.load(run, "cpu"), blobs(3, (24, 40))[0]
    weights = model.network.class_layer.weight.detach().flatten(1).numpy()
    expected = [prediction.logits for prediction in model.predict(x)]
    np.testing.assert_allclose(model.embed(x) @ weights.T / model.card.temperature, expected, atol=1e-4)
    assert model.embed([]).shape == (0, 16)


@given(st.sampled_from(["max", "avg"]), st.integers(1, 4), st.integers(1, 4), st.integers(0, 2), st.integers(4, 9))
def test_padding_gives_the_windows_of_ceil_mode(kind, window, stride, padding, side):
    padding, x = min(padding, window // 2), torch.randn(1, 2, side, side + 1)
    settings = {"kernel_shape": [window] * 2, "strides": [stride] * 2, "pads": [padding] * 4, "ceil_mode": 1}
    node = onnx.helper.make_node("MaxPool" if kind == "max" else "AveragePool", ["x"], ["y"], **settings)
    onnx_format._pad_in_place_of_ceil(node)
    ends = [[onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in "xy"]
    graph, opsets = onnx.helper.make_graph([node], "pool", *ends), [onnx.helper.make_opsetid("", onnx_format.OPSET)]
    session = onnxruntime.InferenceSession(
        onnx.helper.make_model_gen_version(graph, opset_imports=opsets).SerializeToString()
    )
    pool = F.max_pool2d if kind == "max" else partial(F.avg_pool2d, count_include_pad=False)
    np.testing.assert_allclose(
        session.run(["y"], {"x": x.numpy()})[0], pool(x, window, stride, padding, ceil_mode=True), atol=1e-6
    )


def test_another_process_can_be_handed_it(exported):
    model, x = nin.load(exported), blobs(2)[0]
    assert (probabilities(pickle.loads(pickle.dumps(model)), x) == probabilities(model, x)).all()


def test_the_file_is_folded_described_and_free_of_paths(exported):
    proto = onnx.load(exported)
    onnx.checker.check_model(proto, full_check=True)
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    assert json.loads(metadata["classes"]) == ["blue", "green", "red"] and "40 wide by 24 high" in metadata["resize"]
    assert "BatchNormalization" not in {node.op_type for node in proto.graph.node}
    assert b".py" not in exported.read_bytes()


def test_eval_predict_and_explain_do_not_import_pytorch(exported, photos, tmp_path):
    image = next(photos.rglob("*.png"))
    commands = [
        ["eval", exported, photos, "--json", "--report", tmp_path / "r.html"],
        ["predict", exported, image],
        ["explain", exported, image, "--out", tmp_path, "--full-size"],
        ["--help"],
    ]
    script = f"""
import sys
from nin.cli.app import app
for command in {[list(map(str, command)) for command in commands]}:
    assert not app(command, standalone_mode=False)
assert "torch" not in sys.modules
"""
    output = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert json.loads(output.splitlines()[0]).items() >= {"split": "val", "count": 30, "accuracy": 1}.items()


def test_a_large_image_has_the_same_maps(exported, run):
    image = blobs(1, (71, 650))[0]
    np.testing.assert_allclose(
        *(nin.load(m).predict(image, full_size=True)[0].maps for m in (exported, run)), atol=1e-3
    )


def test_int8_reports_its_cost(run, photos, tmp_path):
    facts = cli("export", run, tmp_path / "q.onnx", "--int8", "--data", photos, "--json").json
    assert (
        facts["count"] == 30 and facts["int8_accuracy"] == nin.load(tmp_path / "q.onnx").evaluate(photos).accuracy == 1
    )
    assert any(t.data_type == onnx.TensorProto.INT8 for t in onnx.load(tmp_path / "q.onnx").graph.initializer)


@pytest.mark.parametrize("head", [Head(), Head(kind="dense", hidden=(24,))], ids=["gap", "dense"])
def test_every_layer_in_int8_stays_near_the_exact_one(head, tmp_path):
    model, x = untrained(SMALL.replace(head=head, size=(8, 8))), np.stack([noise(seed, (8, 8)) for seed in range(16)])
    model.export(tmp_path / "m.onnx")
    quantizer = Quantizer(onnx.load(tmp_path / "m.onnx"), [x])
    small = quantizer.quantized(quantizer.layers)
    onnx.checker.check_model(small, full_check=True)
    answers = onnxruntime.InferenceSession(small.SerializeToString()).run(["probabilities"], {"images": x})[0]
    assert len(quantizer.layers) == (7 if head.hidden else 5)
    np.testing.assert_allclose(answers, probabilities(model, x), atol=0.06)


def spoilt(run, blocks):
    """The same answers, with one channel so large that int8 leaves nothing of the others in each of these blocks."""
    model = nin.load(run, "cpu")
    with torch.no_grad():
        for block in (model.network.body[i] for i in blocks):
            block.norm1.weight[0] *= 1e4
            block.norm1.bias[0] *= 1e4
            block.conv2.weight[:, 0] /= 1e4
    return model


def test_sensitive_layers_stay_in_float(run, photos, tmp_path):
    facts = spoilt(run, [1]).export(tmp_path / "q.onnx", int8=True, data=photos)
    assert (facts["int8_layers"], facts["float_layers"], facts["int8_accuracy"]) == (2, 3, 1)


def test_a_model_that_int8_would_spoil_is_not_written(run, photos, tmp_path):
    with pytest.raises(nin.NinError, match="nothing was written"):
        spoilt(run, [1, 2]).export(tmp_path / "q.onnx", int8=True, data=photos)
    assert not list(tmp_path.iterdir())


def test_a_wrong_export_is_not_kept(run, tmp_path, monkeypatch):
    (tmp_path / "m.onnx").write_text("earlier")
    monkeypatch.setattr(onnx_format._Probabilities, "forward", lambda self, x: tuple(2 * t for t in self.model(x)))
    with pytest.raises(nin.NinError, match="not kept"):
        nin.load(run).export(tmp_path / "m.onnx")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
    with pytest.raises(nin.InputError, match="damaged"):
        nin.load(tmp_path / "m.onnx")
