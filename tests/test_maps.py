import io

import numpy as np
import pytest
import torch
from helpers import COLOURS, SMALL, blobs, cli, save, untrained
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import nin
from nin.inference import maps
from nin.inference.maps import Placement
from nin.models.card import Grid
from nin.models.spec import Head
from nin.models.table import find_architecture

PLACEMENT = Placement(Grid(offset=(3.5, 3.5), stride=4, field=9), seen=(32, 48), size=(320, 240))


@given(st.floats(70, 270), st.floats(35, 205))
def test_the_peak_the_box_and_the_picture_agree_on_a_bump(y, x):
    rows, columns = PLACEMENT.centres(0, 8)[:, None], PLACEMENT.centres(1, 12)
    values = np.exp(-(((rows - y) / 60) ** 2) - ((columns - x) / 30) ** 2)
    (peak_x, peak_y), (x0, y0, x1, y1) = PLACEMENT.peak(values), PLACEMENT.box(values)
    assert abs(peak_x - x) < 3 and abs(peak_y - y) < 4
    assert 0 <= x0 <= peak_x < x1 <= 240 and 0 <= y0 <= peak_y < y1 <= 320 and x1 - x0 <= 80
    drawn = PLACEMENT.resample(values, (320, 240))
    row, column = np.unravel_index(drawn.argmax(), drawn.shape)
    assert abs(row - y) <= 21 and abs(column - x) <= 11


def test_the_peak_is_on_the_evidence_in_the_upright_original(run, tmp_path):
    x, _, centres = blobs(30, (24, 40), seed=8)
    exif = Image.Exif()
    exif[274] = 6
    paths = [
        save(tmp_path / f"{i}.png", np.rot90(image.repeat(5, 0).repeat(3, 1)), exif=exif) for i, image in enumerate(x)
    ]
    errors = np.array([p.peak[::-1] for p in nin.load(run).predict(paths)]) / (5, 3) - centres
    assert np.abs(errors).max() <= 4 and np.abs(errors.mean(0)).max() < 1.5


@pytest.mark.parametrize("size", [(5, 7), (33, 200), (131, 90)])
@pytest.mark.parametrize("classic", [False, True])
def test_tiles_give_the_maps_of_one_pass(size, classic, small_toml, monkeypatch):
    monkeypatch.setattr(maps, "_TILE", 16)
    model = untrained((find_architecture(small_toml) if classic else SMALL).replace(size=(4, 4)))
    image = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    with torch.no_grad():
        whole = model.module(torch.from_numpy(image[None]))[1][0]
    np.testing.assert_allclose(model.predict(image, full_size=True)[0].maps, whole, atol=1e-4)


def test_a_class_is_found_in_a_large_image(run):
    image = np.random.default_rng(0).integers(90, 150, (700, 900, 3), dtype=np.uint8)
    image[600:606, 150:156], image[40:46, 800:806] = COLOURS["red"], COLOURS["green"]
    (p,) = nin.load(run).predict(image, full_size=True)
    assert p.locate("red")[0] == pytest.approx((153, 603), abs=4)
    assert p.locate("green")[0] == pytest.approx((803, 43), abs=4)


def test_a_model_tied_to_its_size_is_tiled_at_that_size():
    model = untrained(SMALL.replace(size=(8, 8)), "local-contrast")
    (p,) = model.predict(blobs(1, (21, 40))[0], full_size=True)
    assert p.maps.shape == (10, 10, 20) and p.maps.all()
    assert model.predict(np.zeros((3, 5, 3), np.uint8), full_size=True)[0].maps.shape == (10, 1, 2)


def test_an_absent_class_looks_cold_and_a_prediction_shows_itself(run):
    (p,) = nin.load(run).predict(blobs(1, (24, 40))[0])
    warmth = {name: np.asarray(p.overlay(name))[p.peak[::-1]][0] for name in COLOURS}
    assert warmth["blue"] > 150 > 2 * max(warmth["green"], warmth["red"])
    assert Image.open(io.BytesIO(p._repr_png_())).format == "PNG" and "blue" in repr(p)


def test_explain_writes_pictures_and_overwrites_none(run, tmp_path):
    paths = [save(tmp_path / folder / "a.png", blobs(1, (300, 500))[0][0]) for folder in ("x", "y")]
    outcome = cli("explain", run, *paths, "missing.png", "--out", tmp_path / "maps", "--json")
    first, second, failed = outcome.lines
    assert outcome.code == 1 and set(failed) == {"path", "error"} and first["overlay"] != second["overlay"]
    assert Image.open(first["overlay"]).size == (500, 300) and len(list((tmp_path / "maps").iterdir())) == 4
    assert first["box"][0] <= first["peak"][0] < first["box"][2] <= 500
    assert "mix with your images" in cli("explain", run, tmp_path / "x", "--out", tmp_path / "x" / "maps").err


def test_a_dense_head_predicts_but_has_no_maps(tmp_path):
    path = untrained(SMALL.replace(head=Head(kind="dense"))).save(tmp_path / "dense.safetensors")
    image = save(tmp_path / "a.png", blobs(1)[0][0])
    assert nin.load(path).predict(image)[0].maps is None
    outcome = cli("explain", path, image, "--out", tmp_path / "maps")
    assert outcome.code == 2 and "dense layers" in outcome.err and not (tmp_path / "maps").exists()


@pytest.mark.parametrize("place", [16, 21, 40, 60, 75, 80])
def test_a_sharp_peak_lies_where_two_cells_share_a_thing_even_at_the_edge(place):
    centres = np.array([16, 48, 80])
    line = 3 + (1 - np.abs(centres - place - 0.01) / 32).clip(min=0)
    placement = Placement(Grid(offset=(16, 16), stride=32, field=400, sharp=True), (96, 96), (96, 96))
    assert placement.peak(np.outer(line, line)) == (place, place)
