import json
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch
from helpers import blobs, probabilities
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import nin

STORED = Path(__file__).parent / "stored" / "v1"


def test_format_version_1_opens_and_answers_as_it_did():
    """Never regenerate these files: they stand for the models and runs that users keep."""
    expected = json.loads((STORED / "expected.json").read_text())
    for name, values in expected.items():
        np.testing.assert_allclose(probabilities(nin.load(STORED / name), STORED / "image.png")[0], values, atol=1e-5)


def test_a_stored_run_resumes(tmp_path):
    for path in (STORED / "stopped-run").iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    model = nin.train(STORED / "data.npz", out=tmp_path, resume=True)
    assert model.history[0] == json.loads((STORED / "stopped-run/metrics.jsonl").read_text().splitlines()[0])
    assert len(model.history) == 3


@pytest.mark.parametrize(("half", "tolerance"), [(False, 0), (True, 1e-2)])
def test_the_file_is_complete(run, tmp_path, half, tolerance):
    model, x = nin.load(run), blobs(4)[0]
    again = nin.load(model.save(tmp_path / "m.safetensors", half=half))
    assert again.card == model.card and (again.engine.seen["val"] == model.engine.seen["val"]).all()
    np.testing.assert_allclose(probabilities(again, x), probabilities(model, x), atol=tolerance, rtol=0)


def huge(card, tensors):
    for block in card["architecture"]["blocks"]:
        block["window"], block["widths"][0] = 63, 16384


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda card, tensors: card.update(format_version=2), "format version 2.*Upgrade"),
        (lambda card, tensors: card.update(classes=["a"]), "class names"),
        (lambda card, tensors: card.update(temperature=0), "temperature"),
        (lambda card, tensors: tensors.pop("network.body.block1.conv1.weight"), "block1.conv1.weight"),
        (lambda card, tensors: tensors["network.body.block1.conv1.weight"].fill_(torch.nan), "not finite"),
        (huge, "misshapen"),
    ],
)
def test_a_wrong_file_is_refused_by_cause(run, tmp_path, change, message):
    tensors = {name: t.clone() for name, t in load_file(run / "model.safetensors").items()}
    with safetensors.safe_open(run / "model.safetensors", "pt") as file:
        card = json.loads(file.metadata()["nin"])
    change(card, tensors)
    save_file(tensors, tmp_path / "m.safetensors", {"nin": json.dumps(card)})
    with pytest.raises(nin.InputError, match=message):
        nin.load(tmp_path / "m.safetensors")


def test_another_programs_file_is_refused(tmp_path):
    save_file({"weight": torch.zeros(1)}, tmp_path / "m.safetensors")
    with pytest.raises(nin.InputError, match="not a nin model"):
        nin.load(tmp_path / "m.safetensors")


@given(place=st.integers(0, 3000), byte=st.sampled_from(b'09"{a\0'))
def test_a_damaged_header_gives_a_model_or_a_message(run, tmp_path_factory, place, byte):
    content = bytearray((run / "model.safetensors").read_bytes())
    content[place] = byte
    (path := tmp_path_factory.getbasetemp() / "damaged.safetensors").write_bytes(content)
    try:
        assert len(nin.load(path).classes) == 3
    except nin.InputError as error:
        assert str(error).endswith(".")


def test_a_bit_flipped_in_the_weights_is_noticed(run, tmp_path):
    content = bytearray((run / "model.safetensors").read_bytes())
    content[-2000] ^= 1
    (tmp_path / "m.safetensors").write_bytes(content)
    with pytest.raises(nin.InputError, match="damaged"):
        nin.load(tmp_path / "m.safetensors")
