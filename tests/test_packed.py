"""CIFAR, IDX, SVHN, `.npz`, arrays and downloads."""

import dataclasses
import functools
import gzip
import hashlib
import http.server
import io
import os
import pickle
import shutil
import struct
import threading
import zipfile

import numpy as np
import pytest
import scipy.io
import torch
from helpers import SMALL
from hypothesis import given
from hypothesis import strategies as st

import nin
from nin.data import named
from nin.data.dataset import load, typical_size
from nin.data.images import store
from nin.data.sources import open_source
from nin.training.recipes import find_recipe

X = np.random.default_rng(0).integers(256, size=(20, 32, 32, 3), dtype=np.uint8)
Y = np.arange(20) % 10
ROWS = X.transpose(0, 3, 1, 2).reshape(20, -1)


def contents(data, split="train"):
    listing = open_source(data)
    images = load(listing, typical_size(listing)).splits[split]
    return listing, images.pixels(slice(None)), images.labels


def idx(array):
    return struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


def write_cifar10(folder):
    folder.mkdir(parents=True)
    records = np.column_stack([Y, ROWS]).astype(np.uint8)
    for name, rows in (("data_batch_1", records[:12]), ("data_batch_2", records[12:]), ("test_batch", records[:5])):
        rows.tofile(folder / f"{name}.bin")
    return folder


def test_cifar_binary(tmp_path):
    write_cifar10(tmp_path / "ten" / "cifar-10-batches-bin")
    listing, x, y = contents(tmp_path / "ten")
    assert (listing.name, listing.classes[3]) == ("cifar10", "cat") and (x == X).all() and (y == Y).all()
    (tmp_path / "hundred").mkdir()
    np.column_stack([Y, Y + 90, ROWS]).astype(np.uint8).tofile(tmp_path / "hundred/train.bin")
    listing, x, y = contents(tmp_path / "hundred")
    assert (listing.name, listing.classes[99]) == ("cifar100", "worm") and (x == X).all() and (y == Y + 90).all()
    with pytest.raises(nin.InputError, match="several data sets"):
        open_source(tmp_path)


def python2_batch():
    """The opcodes that Python 2 and the NumPy of 2009 wrote for the official files."""
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\1b\x87R(K\1K\x14M\0\x0c\x86"
        b"cnumpy\ndtype\nU\2u1K\0K\1\x87R(K\3U\1|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb\x89"
        b"T" + struct.pack("<I", ROWS.size) + ROWS.tobytes() + b"tb"
    )
    return b"\x80\2}(U\4data" + array + b"U\6labels](" + b"".join(b"K" + bytes([y]) for y in Y) + b"eu."


@pytest.mark.parametrize("protocol", ["python2", 2, 4, 5])
def test_cifar_pickled(tmp_path, protocol):
    batch = {b"data": np.ascontiguousarray(ROWS), b"labels": Y.tolist()}
    (tmp_path / "data_batch_1").write_bytes(python2_batch() if protocol == "python2" else pickle.dumps(batch, protocol))
    (tmp_path / "batches.meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}))
    listing, x, y = contents(tmp_path)
    assert listing.classes == tuple("abcdefghij") and (x == X).all() and (y == Y).all()


def test_cifar100_pickled(tmp_path):
    (tmp_path / "train").write_bytes(
        pickle.dumps({"data": ROWS.copy(), "fine_labels": Y.tolist(), "coarse_labels": []})
    )
    (tmp_path / "meta").write_bytes(pickle.dumps({b"fine_label_names": [b"n%d" % i for i in range(100)]}))
    listing, x, _ = contents(tmp_path)
    assert listing.classes[99] == "n99" and (x == X).all()


def test_a_pickle_runs_no_code(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({"data": Maker()}))
    with pytest.raises(nin.InputError, match="not plain data"):
        open_source(tmp_path)
    assert not (tmp_path / "made").exists()


def test_idx_packed_or_not(tmp_path):
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(X[..., 0])))
    (tmp_path / "train-images-idx3-ubyte").write_bytes(idx(X[..., 0]))
    with pytest.raises(nin.InputError, match="no IDX file of labels"):
        open_source(tmp_path)
    (tmp_path / "train-labels.idx1-ubyte").write_bytes(idx(Y))
    listing, x, y = contents(tmp_path)
    assert listing.name is None and (x == X[..., :1]).all() and (y == Y).all()


def test_svhn_reader_and_recipe(tmp_path):
    for name in ("train", "extra", "test"):
        images = np.roll(X, len(name) + ord(name[0]), 1) if name != "train" else X
        scipy.io.savemat(
            tmp_path / f"{name}_32x32.mat", {"X": images.transpose(1, 2, 3, 0), "y": np.where(Y, Y, 10)[:, None]}
        )
    listing, x, y = contents(tmp_path)
    assert listing.name == "svhn" and len(x) == 40 and (x[:20] == X).all() and (y[:20] == Y).all()
    assert find_recipe("paper", "svhn").arch == "nin-svhn"
    model = nin.train(tmp_path, recipe="paper", arch=SMALL, epochs=1)
    assert model.card.preprocessing == "local-contrast"
    assert len(model.engine.seen["val"]) == 20  # half of each class of each file, here; 400 and 200 of the real ones


def test_npz(tmp_path):
    np.savez_compressed(
        tmp_path / "a.npz", x_train=X, y_train=Y[:, None], x_test=np.asfortranarray(X[:4]), y_test=Y[:4]
    )
    assert (contents(tmp_path / "a.npz")[1] == X).all() and (contents(tmp_path, "test")[1] == X[:4]).all()
    np.savez(tmp_path / "a.npz", pictures=X)
    with pytest.raises(nin.InputError, match=r"x_train and y_train.*pictures"):
        open_source(tmp_path / "a.npz")
    np.savez(tmp_path / "a.npz", x=X, y=Y.astype(object))
    with pytest.raises(nin.InputError, match="Python objects"):
        open_source(tmp_path / "a.npz")


def test_an_npz_header_cannot_claim_what_it_lacks(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        for name, shape in (("x.npy", (10**6, 999, 999)), ("y.npy", (10**6,))):
            header = io.BytesIO()
            np.lib.format.write_array_header_1_0(header, {"shape": shape, "fortran_order": False, "descr": "|u1"})
            archive.writestr(name, header.getvalue() + bytes(10**6))
    with pytest.raises(nin.InputError, match="not a sound"):
        open_source(tmp_path / "a.npz")


@pytest.mark.parametrize(
    "data",
    [
        (X, Y),
        (X / 255, np.eye(10)[Y]),
        (torch.from_numpy(X).permute(0, 3, 1, 2).float(), torch.from_numpy(Y)),
        (list(X), [str(y) for y in Y]),
        ((X, Y), (X[:2], Y[:2])),
        {"train_images": X.astype(np.int64), "train_labels": Y.astype(float)},
    ],
)
def test_arrays(data):
    listing, x, y = contents(data)
    assert listing.classes == tuple("0123456789") and (x == X).all() and (y == Y).all()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X, Y[1:]), "one label each"),
        ((X, Y / 3), "whole numbers"),
        ((X - 128.0, Y), "0..255"),
        ((ROWS, Y), "shape"),
        (X, "pair"),
    ],
)
def test_bad_arrays(data, message):
    with pytest.raises(nin.InputError, match=message):
        contents(data)


def test_a_large_array_goes_to_a_mapped_file(monkeypatch):
    monkeypatch.setattr(store, "MEMORY_BYTES", 1000)
    images = load(open_source((X, Y)), (32, 32)).splits["train"]
    assert isinstance(images.store.pixels.base, np.memmap) and (images.pixels(slice(None)) == X).all()


def test_a_named_set_is_known_in_any_order(monkeypatch):
    x, y = np.resize(X[:, :2, :2], (10_000, 2, 2, 3)), np.arange(10_000) % 10
    known = dataclasses.replace(named.NAMED_SETS["cifar10"], shape=(2, 2, 3), pixel_sums=(int(x.sum()),))
    monkeypatch.setitem(named.NAMED_SETS, "cifar10", known)
    assert open_source((x[::-1], y)).classes == known.classes
    assert open_source((x // 2, y)).name is None


def _npz():
    np.savez(buffer := io.BytesIO(), x=X[:2, :2, :2], y=Y[:2])
    return buffer.getvalue()


SOUND = {
    "data_batch_1": python2_batch(),
    "data_batch_1.bin": np.column_stack([Y, ROWS]).astype(np.uint8).tobytes(),
    "train-images-idx3-ubyte": idx(X[..., 0]),
    "train-images-idx3-ubyte.gz": gzip.compress(idx(X[..., 0])),
    "a.npz": _npz(),
}


@pytest.mark.parametrize("name", SOUND)
@given(place=st.integers(0, 160), damage=st.binary(max_size=4), cut=st.integers(0, 4))
def test_a_damaged_file_gives_images_or_a_message(tmp_path_factory, name, place, damage, cut):
    folder = tmp_path_factory.mktemp("damaged")
    (folder / name).write_bytes(SOUND[name][:place] + damage + SOUND[name][place + cut :])
    if "idx" in name:
        (folder / "train-labels-idx1-ubyte").write_bytes(idx(Y))
    try:
        _, x, y = contents(folder)
        assert len(x) == len(y) > 0
    except nin.InputError as error:
        assert str(error).endswith(".")


def test_a_named_set_downloads_once_and_is_checked(tmp_path, monkeypatch):
    write_cifar10(tmp_path / "files" / "cifar-10-batches-bin")
    (tmp_path / "site").mkdir()
    archive = tmp_path / "site" / "cifar-10-binary.tar.gz"
    shutil.make_archive(tmp_path / "site" / "cifar-10-binary", "gztar", tmp_path / "files")
    sound = archive.read_bytes()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=archive.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address, files = f"http://127.0.0.1:{server.server_port}/", {archive.name: hashlib.sha256(sound).hexdigest()}
        local = dataclasses.replace(named.NAMED_SETS["cifar10"], address=address, files=files, second_host=None)
        monkeypatch.setitem(named.NAMED_SETS, "cifar10", local)
        monkeypatch.setenv("NIN_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        archive.unlink()
        with pytest.raises(nin.InputError, match=r"Could not download.*local copy"):
            open_source("cifar10")
        archive.write_text("<html>Please log in</html>")
        with pytest.raises(nin.InputError, match=r"checksum.*local copy"):
            open_source("cifar10")
        archive.write_bytes(sound)
        assert (contents("cifar10")[1] == X).all()
        server.shutdown()
    assert (contents("cifar10")[1] == X).all()
