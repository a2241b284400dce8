"""Images of more than 8 bits, and transparent ones."""

import numpy as np
import pytest
import tifffile
from helpers import SMALL, blobs, noise, probabilities, save

import nin
from nin.data.dataset import load
from nin.data.sources import open_source

IMAGES, LABELS, _ = blobs(36)
GREY = IMAGES[..., 1]
COLOUR = noise(0, (10, 14))


def write(root, images, suffix="png"):
    for i, image in enumerate(images):
        save(root / str(LABELS[i]) / f"{i}.{suffix}", image)
    return root


def deep(images, bits):
    return np.rint(images / 255 * (2**bits - 1)).astype(np.uint16)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    sets = {8: GREY, 12: deep(GREY, 12), 16: deep(GREY, 16)}
    options = {"arch": SMALL, "epochs": 1, "val": 0}
    return {bits: nin.train(write(tmp_path_factory.mktemp("deep"), x), **options) for bits, x in sets.items()}


@pytest.mark.parametrize(("model", "bits"), [(8, 12), (8, 10), (12, 16), (16, 12)])
def test_another_depth_is_an_error_for_that_image(models, tmp_path, model, bits):
    wrong = deep(GREY[1], bits)
    sources = [save(tmp_path / "a.png", wrong), save(tmp_path / "a.tif", wrong), wrong, GREY[1]]
    *failures, answer = models[model].stream(sources)
    assert ["its values run from" in failure.error for failure in failures] == [True] * 3
    assert isinstance(answer, nin.Prediction)
    with pytest.raises(nin.InputError, match="its values run from"):
        models[model].evaluate(write(tmp_path / "set", deep(GREY[:6], bits)))


@pytest.mark.parametrize(("model", "bits"), [(8, 16), (12, 12), (16, 16)])
def test_a_depth_that_fits_gives_the_answer_for_8_bits(models, tmp_path, model, bits):
    sources = [save(tmp_path / "a.png", deep(GREY[1], bits)), deep(GREY[1], bits), GREY[1] / 255]
    np.testing.assert_allclose(probabilities(models[model], sources), probabilities(models[model], [GREY[1]] * 3))


def test_whole_numbers_up_to_255_are_ambiguous_for_a_deep_model(models):
    with pytest.raises(nin.ImageError, match="as uint8 or as uint16"):
        models[12].predict([GREY[1].astype(np.int64)])
    wide = deep(GREY[1], 12).astype(np.int64)
    np.testing.assert_allclose(probabilities(models[12], [wide]), probabilities(models[12], [GREY[1]]))


@pytest.mark.parametrize(
    ("dtype", "white", "outlier", "rows"),
    [
        (np.float32, 1, -9999, 1),
        (np.float32, 1, -9999, 96),
        (np.float32, 1, np.nan, 96),
        (np.float32, 1, -3.4e38, 96),
        (np.float32, 1, 180, 1),
        (np.uint16, 4095, 65535, 1),
        (np.uint16, 4095, 51234, 2),
    ],
)
@pytest.mark.parametrize("as_files", [True, False])
def test_the_range_ignores_outliers(tmp_path, dtype, white, outlier, rows, as_files):
    values = (GREY[:9] / 255 * white + 0.5 * (white > 1)).astype(dtype)
    values[4].flat[:rows] = outlier
    dataset = load(open_source(write(tmp_path, values, "tif") if as_files else (values, LABELS[:9])), (16, 16), 1)
    images = dataset.splits["train"]
    order = [int(images.name(i).rpartition("/")[2][:-4]) for i in range(9)] if as_files else range(9)
    assert (images.pixels(slice(None))[:, 6:, :, 0] == GREY[order, 6:]).all()


@pytest.mark.parametrize(("inks", "background"), [((255, 255), 0), ((255, 0), 128), ((0, 90), 255)])
def test_shapes_on_transparency_survive(tmp_path, inks, background):
    for i in range(12):
        glyph = np.full((16, 16, 4), inks[i % 2], np.uint8)
        glyph[..., 3] = 255 * (noise(i, (16, 16))[..., 0] > 128)
        path = save(tmp_path / "data" / "ab"[i % 2] / f"{i}.png", glyph)
    nin.train(tmp_path / "data", arch=SMALL, epochs=1, val=0).save(tmp_path / "m.safetensors")
    model = nin.load(tmp_path / "m.safetensors")
    shown = np.where(glyph[..., 3], inks[1], background).astype(np.uint8)
    assert model.card.backdrop == background and (model.predict(path)[0].image()[..., 0] == shown).all()
    np.testing.assert_allclose(probabilities(model, [path]), probabilities(model, [shown]))


def test_a_shape_that_the_models_background_would_hide_is_an_error(models):
    glyph = np.full((16, 16, 4), 255, np.uint8)
    glyph[:8, :, 3] = 0
    with pytest.raises(nin.ImageError, match="white on transparency"):
        models[8].predict([glyph])


def bands(count):
    return np.dstack([deep(COLOUR, 16), *[np.full((10, 14), 900, np.uint16)] * (count - 3)])


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (bands(4), {"photometric": "rgb", "extrasamples": ["unspecified"]}),
        (bands(4), {"photometric": "rgb"}),
        (bands(3).transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}),
        (bands(3), {"photometric": "rgb", "compression": "lzw", "byteorder": ">"}),
        (bands(6), {"photometric": "minisblack", "planarconfig": "contig"}),
        ((COLOUR / 255).astype(np.float32), {"photometric": "rgb"}),
        (np.rot90(bands(3)), {"photometric": "rgb", "extratags": [(274, "H", 1, 6)]}),
        (65535 - bands(3)[..., 0], {"photometric": "miniswhite"}),
    ],
    ids=range(8),
)
def test_a_deep_tiff_looks_as_in_a_viewer(tmp_path, values, options):
    tifffile.imwrite(tmp_path / "a.tif", values, **options)
    assert (nin.read_image(tmp_path / "a.tif") == (COLOUR if values.ndim == 3 else COLOUR[..., :1])).all()


def test_a_deep_tiff_with_true_transparency_or_cut_short(tmp_path):
    values = bands(4)
    values[..., 3], values[0, :, 3] = 65535, 0
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="rgb")
    shown = nin.read_image(tmp_path / "a.tif")
    assert (shown[0] == 255).all() and (shown[1:] == COLOUR[1:]).all()
    with pytest.raises(nin.ImageError, match="damaged"):
        nin.read_image((tmp_path / "a.tif").read_bytes()[:500])
