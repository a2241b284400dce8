import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from helpers import noise, save
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

import nin
from nin.data.images import decode

pillow_heif.register_heif_opener()

PICTURE = np.zeros((32, 48, 3), np.uint8)
PICTURE[:16, :16], PICTURE[16:, 16:] = (250, 20, 20), (20, 20, 250)
# The stored pixels that each EXIF orientation turns into PICTURE.
STORED = {
    1: PICTURE,
    2: PICTURE[:, ::-1],
    3: PICTURE[::-1, ::-1],
    4: PICTURE[::-1],
    5: PICTURE.transpose(1, 0, 2),
    6: np.rot90(PICTURE),
    7: np.rot90(PICTURE, 2).transpose(1, 0, 2),
    8: np.rot90(PICTURE, -1),
}


def png(values, depth, colour_type, *chunks):
    """Pillow cannot write 16-bit colour or 4-bit grey."""
    header = struct.pack(
        ">IIBBBBB", values.shape[1] * (2 if depth == 4 else 1), len(values), depth, colour_type, 0, 0, 0
    )
    rows = b"".join(b"\0" + row.astype(">u2" if depth == 16 else "u1").tobytes() for row in values)
    parts = [b"IHDR" + header, *chunks, b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(p) - 4) + p + struct.pack(">I", zlib.crc32(p)) for p in parts
    )


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp", "avif", "heic"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_rotation(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    path = (
        save(tmp_path / f"a.{suffix}", STORED[orientation], exif=exif.tobytes(), quality=95)
        if suffix != "tiff"
        else save(tmp_path / "a.tiff", STORED[orientation], exif=exif)
    )
    assert np.abs(nin.read_image(path).astype(int) - PICTURE).mean() < 6
    assert decode.decode(path, (8, 8)).size == decode.measure(path) == (32, 48)


@pytest.mark.parametrize(
    ("mode", "suffix"), [("P", "gif"), ("P", "png"), ("CMYK", "jpg"), ("CMYK", "tiff"), ("RGB", "bmp")]
)
def test_palette_and_cmyk(tmp_path, mode, suffix):
    path = save(tmp_path / f"a.{suffix}", Image.fromarray(PICTURE).convert(mode, palette=Image.Palette.ADAPTIVE))
    assert np.abs(nin.read_image(path).astype(int) - PICTURE).mean() < 4


def test_transparency_is_on_white(tmp_path):
    rgba = np.array([[[0, 0, 0, 0], [0, 0, 0, 128], [9, 9, 9, 255]]], np.uint8)
    for source in (save(tmp_path / "a.png", rgba), Image.fromarray(rgba).convert("LA"), rgba):
        assert nin.read_image(source)[0].tolist() == [[255] * 3, [127] * 3, [9] * 3]
    assert nin.read_image(png(np.array([[0x3F]]), 4, 0, b"tRNS\0\3"))[0, :, 0].tolist() == [255, 255]
    assert nin.read_image(png(np.array([[300, 301]]), 16, 0, b"tRNS\1\x2c"))[0, :, 0].tolist() == [255, 1]


@pytest.mark.parametrize("kind", ["png", "tiff", "colour"])
def test_sixteen_bits_by_depth_or_by_range(tmp_path, kind):
    values = np.array([[0, 1000, 4095, 65535]], np.uint16)
    source = png(np.dstack([values] * 3), 16, 2) if kind == "colour" else save(tmp_path / f"a.{kind}", values)
    assert nin.read_image(source)[0, :, 1].tolist() == [0, 4, 16, 255]
    assert nin.read_image(source, (0, 4095))[0, :, 1].tolist() == [0, 62, 255, 255]


def test_a_colour_profile_is_applied_and_a_broken_one_ignored(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    shown = nin.read_image(save(tmp_path / "a.png", PICTURE, icc_profile=swapped))
    assert np.abs(shown.astype(int) - PICTURE[..., ::-1]).max() <= 2
    assert (nin.read_image(save(tmp_path / "b.png", PICTURE, icc_profile=b"junk")) == PICTURE).all()


def test_paths_images_and_arrays_agree(tmp_path):
    pixels = noise(0, (30, 50))
    path = save(tmp_path / "a.png", pixels)
    expected = np.asarray(Image.fromarray(pixels).resize((20, 10), Image.Resampling.BILINEAR))
    with Image.open(path) as opened:
        for source in (path, str(path), opened, pixels, pixels / 255, pixels.astype(float), pixels.transpose(2, 0, 1)):
            assert (decode.decode(source, (10, 20)).pixels == expected).all()


def test_a_large_jpeg_decoded_small_is_near_the_full_decode(tmp_path):
    path = save(tmp_path / "a.jpg", Image.fromarray(noise(0)).resize((1600, 1200), Image.Resampling.BICUBIC))
    small, full = (decode.decode(source, (48, 64)) for source in (path, nin.read_image(path)))
    assert small.size == (1200, 1600) and np.abs(small.pixels.astype(int) - full.pixels).mean() < 1


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (b"", "empty"),
        (b"<html>", "not an image"),
        (png(noise(0), 8, 2)[:200], "damaged"),
        (png(np.zeros((1, 1)), 8, 0)[:8] + png(np.empty((20_000, 20_000, 0)), 8, 0)[8:], "limit of 160,000,000 pixels"),
        ("missing.jpg", "No such file"),
        (np.full((4, 4), -2.0), "0..255"),
        (np.zeros(4), "shape"),
    ],
    ids=range(7),
)
def test_the_reason_is_given(source, reason):
    with pytest.raises(nin.ImageError, match=reason):
        nin.read_image(source)


@given(st.sampled_from(["JPEG", "PNG", "GIF", "BMP", "WEBP"]), st.integers(30, 400), st.binary(max_size=4))
def test_damage_gives_an_image_or_a_reason(kind, place, damage):
    Image.fromarray(noise(0)).save(buffer := io.BytesIO(), kind)
    content = buffer.getvalue()
    try:
        assert decode.decode(content[:place] + damage + content[place + 2 :], (8, 8)).pixels.shape == (8, 8, 3)
    except nin.ImageError as error:
        assert str(error)


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_rough_decode_is_near_the_exact_one(tmp_path, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    picture = Image.fromarray(noise(0, (4, 4))).resize((333, 251), Image.Resampling.BICUBIC)
    path = save(tmp_path / "a.jpg", picture, exif=exif.tobytes(), quality=95)
    rough, exact = (decode.decode(path, (48, 64), rough=rough) for rough in (True, False))
    assert rough.size == exact.size and np.abs(rough.pixels.astype(int) - exact.pixels).mean() < 1.5
