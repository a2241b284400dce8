"""Import and export against real Keras."""

import io
import json
import re
import zipfile

import h5py
import numpy as np
import pytest
from helpers import cli, probabilities, untrained

import nin
from nin.formats import keras_file
from nin.models.spec import Head
from nin.models.table import ARCHITECTURES, adapted

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
MEAN, STD = np.array([125.307, 122.95, 113.865]), np.array([62.9932, 62.0887, 66.7048])


@pytest.fixture(scope="module")
def keras():
    import keras

    keras.utils.set_random_seed(0)
    return keras


def pixels(size, channels=3):
    return np.random.default_rng(0).integers(256, size=(3, *size, channels), dtype=np.uint8)


def keras_nin(keras, size, norm=False, functional=False, extra=()):
    layers = keras.layers
    chain = []
    for i, (window, *widths) in enumerate([(5, 12, 9, 7), (5, 8, 8), (3, 8, 10)]):
        for j, width in enumerate(widths):
            chain += [layers.Conv2D(width, 1 if j else window, padding="same", activation=None if norm else "relu")]
            chain += [layers.BatchNormalization(), layers.Activation("relu")] if norm else []
        chain += [layers.MaxPooling2D(3, 2, padding="same"), layers.Dropout(0.5)] if i < 2 else []
    chain += [*extra, layers.GlobalAveragePooling2D(), layers.Activation("softmax")]
    x = inputs = keras.Input((*size, 3))
    for layer in chain if functional else ():
        x = layer(x)
    model = keras.Model(inputs, x) if functional else keras.Sequential([inputs, *chain])
    rng = np.random.default_rng(0)
    model.set_weights([w * 1.5 if w.ndim > 1 else w + rng.uniform(-0.2, 0.3, w.shape) for w in model.get_weights()])
    return model


@pytest.mark.parametrize("suffix", ["h5", "keras"])
@pytest.mark.parametrize(
    ("size", "norm", "functional"), [((32, 32), False, False), ((30, 21), True, False), ((28, 28), True, True)]
)
def test_import(keras, tmp_path, suffix, size, norm, functional):
    theirs, x = keras_nin(keras, size, norm, functional), pixels(size)
    theirs.save(tmp_path / f"k.{suffix}")
    assert cli("import", tmp_path / f"k.{suffix}", tmp_path / "m.safetensors", "--dataset", "cifar10").code == 0
    ours, expected = nin.load(tmp_path / "m.safetensors"), theirs.predict((x - MEAN) / STD, verbose=0)
    assert np.ptp(expected) > 0.02 and ours.classes[0] == "airplane" and len(ours.card.architecture.blocks) == 3
    np.testing.assert_allclose(probabilities(ours, x), expected, atol=1e-5)
    ours.export(tmp_path / "back.h5")
    np.testing.assert_allclose(keras.models.load_model(tmp_path / "back.h5").predict(x, verbose=0), expected, atol=1e-5)


@pytest.mark.parametrize(
    "spec",
    [
        ARCHITECTURES["nin"],
        ARCHITECTURES["nin-caffe"].replace(size=(31, 18)),
        ARCHITECTURES["nin-fast"],
        adapted(ARCHITECTURES["nin-tiny"], (50, 67), 1),
        ARCHITECTURES["cnn"].replace(head=Head(kind="dense", hidden=(6,), dropout=0.5)),
    ],
    ids=lambda spec: spec.name,
)
def test_export(keras, tmp_path, spec):
    ours, x = untrained(spec, temperature=0.8), pixels(spec.size, spec.channels)
    ours.export(tmp_path / "nin.h5")
    expected = probabilities(ours, x)
    np.testing.assert_allclose(keras.models.load_model(tmp_path / "nin.h5").predict(x, verbose=0), expected, atol=1e-4)
    if spec.name in ("nin", "nin-fast", "nin-tiny"):
        again = nin.load(nin.import_keras(tmp_path / "nin.h5", tmp_path / "again.safetensors"))
        np.testing.assert_allclose(probabilities(again, x), expected, atol=1e-4)


def test_what_cannot_cross_is_named(keras, tmp_path):
    keras_nin(keras, (8, 8), extra=[keras.layers.Lambda(lambda x: x, name="mine")]).save(tmp_path / "k.h5")
    outcome = cli("import", tmp_path / "k.h5", tmp_path / "m.safetensors", "--dataset", "cifar10")
    assert outcome.code == 2 and "'mine' (Lambda)" in outcome.err and not (tmp_path / "m.safetensors").exists()
    with pytest.raises(nin.InputError, match="ZCA"):
        untrained(ARCHITECTURES["nin"].replace(size=(8, 8)), "gcn-zca").export(tmp_path / "a.h5")
    with pytest.raises(nin.InputError, match="maxout"):
        untrained(ARCHITECTURES["maxout"].replace(size=(16, 16))).export(tmp_path / "a.h5")


def test_preprocessing_must_be_given(keras, tmp_path):
    theirs, x, names = keras_nin(keras, (8, 8)), pixels((8, 8)), "a,b,c,d,e,f,g,h,i,j"
    theirs.save(tmp_path / "k.keras")
    command = ["import", tmp_path / "k.keras", tmp_path / "m.safetensors"]
    assert "10 classes" in cli(*command).err and "--mean and --std" in cli(*command, "--classes", names).err
    assert cli(*command, "--classes", names, "--mean", "0", "--std", "255").code == 0
    np.testing.assert_allclose(probabilities(nin.load(command[2]), x), theirs.predict(x / 255, verbose=0), atol=1e-5)


@pytest.mark.parametrize("trick", ["not hdf5", "link", "huge"])
def test_an_unsound_file_is_refused(tmp_path, trick):
    with h5py.File(tmp_path / "k.h5", "w") as file:
        file.attrs["model_config"] = json.dumps({})
        if trick == "link":
            file["model_weights"] = h5py.ExternalLink("other.h5", "/")
        else:
            file.create_dataset("w", (10**6, 10**6), "f4", chunks=(10, 10))
    if trick == "not hdf5":
        (tmp_path / "k.h5").write_text("no")
    with pytest.raises(nin.InputError, match={"link": "other files", "huge": "limit"}.get(trick, "damaged")):
        nin.import_keras(tmp_path / "k.h5", tmp_path / "m.safetensors", dataset="cifar10")


@pytest.mark.parametrize(("kind", "window", "stride"), [("Max", 2, 1), ("Average", 2, 1), ("Average", 4, 3)])
def test_a_same_pool_with_more_padding_on_one_side(keras, tmp_path, kind, window, stride):
    pool = getattr(keras.layers, f"{kind}Pooling2D")(window, stride, padding="same")
    theirs, x = keras_nin(keras, (30, 26), extra=[pool]), pixels((30, 26))
    theirs.save(tmp_path / "k.keras")
    ours = nin.load(nin.import_keras(tmp_path / "k.keras", tmp_path / "m.safetensors", dataset="cifar10"))
    before = keras.Sequential(theirs.layers[:-3]).predict((x - MEAN) / STD, verbose=0)
    # TensorFlow's rule, written out: Keras on PyTorch repeats the edge under a wide mean.
    sizes = [-(-side // stride) for side in before.shape[1:3]]
    pads = [max(0, (n - 1) * stride + window - side) for n, side in zip(sizes, before.shape[1:3], strict=True)]
    padded = np.pad(before, [(0, 0), *((p // 2, p - p // 2) for p in pads), (0, 0)], constant_values=np.nan)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (window, window), (1, 2))[:, ::stride, ::stride]
    expected = (np.nanmax if kind == "Max" else np.nanmean)(windows, (4, 5))
    np.testing.assert_allclose([p.maps for p in ours.predict(x)], expected.transpose(0, 3, 1, 2), atol=1e-4)
    if window == 2:
        np.testing.assert_allclose(probabilities(ours, x), theirs.predict((x - MEAN) / STD, verbose=0), atol=1e-5)
    if kind == "Max":
        assert ours.export(tmp_path / "m.onnx")["largest_difference"] < 1e-4


def test_weights_as_tensorflow_2_13_files_them(keras, tmp_path):
    theirs, x = keras_nin(keras, (16, 16), norm=True), pixels((16, 16))
    theirs.save(tmp_path / "new.keras")
    with zipfile.ZipFile(tmp_path / "new.keras") as new, zipfile.ZipFile(tmp_path / "old.keras", "w") as old:
        with h5py.File(weights := io.BytesIO(new.read("model.weights.h5")), "r+") as file:
            for name in list(file["layers"]):
                doubled = re.sub(r"(?<=_)\d+$", lambda number: str(2 * int(number[0])), name)
                file.move(f"layers/{name}", f"_layer_checkpoint_dependencies/{doubled}")
        old.writestr("model.weights.h5", weights.getvalue())
        old.writestr("config.json", new.read("config.json"))
    ours = nin.load(nin.import_keras(tmp_path / "old.keras", tmp_path / "m.safetensors", dataset="cifar10"))
    np.testing.assert_allclose(probabilities(ours, x), theirs.predict((x - MEAN) / STD, verbose=0), atol=1e-5)


def test_a_file_on_which_hdf5_loops_is_refused(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "k.h5", "w") as file:
        file.attrs["model_config"] = "{}"
    content = (tmp_path / "k.h5").read_bytes()
    heap = content.index(b"GCOL") + 16  # an object of no length at the start of the heap of strings
    (tmp_path / "k.h5").write_bytes(content[:heap] + bytes(64) + content[heap + 64 :])
    monkeypatch.setattr(keras_file, "_SECONDS", 2)
    with pytest.raises(nin.InputError, match="damaged"):
        nin.import_keras(tmp_path / "k.h5", tmp_path / "m.safetensors", dataset="cifar10")
