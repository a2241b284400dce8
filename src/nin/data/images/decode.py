"""The one decoder. Training, prediction and overlays all get their pixels here."""

import io
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from nin.data.images.depth import ValueRange, to_uint8
from nin.errors import ImageError

MAX_PIXELS = 160_000_000
BACKGROUND = (255, 255, 255)
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "HEIF", "PPM", "JPEG2000")
_TURNED = (5, 6, 7, 8)  # the EXIF orientations that swap height and width

Source = str | os.PathLike | bytes | Image.Image | np.ndarray
Size = tuple[int, int]  # height, width

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is enforced instead


class Decoded(NamedTuple):
    pixels: np.ndarray  # uint8, height x width x channels
    size: Size  # of the upright original
    extremes: ValueRange | None = None  # the least and the greatest value, if it had more than 8 bits


def read_image(source: Source, value_range: ValueRange | None = None) -> np.ndarray:
    """An image as a viewer shows it: uint8, height x width x 3, upright, in sRGB, with white behind any transparency.

    `source` is a path, a file's bytes, a PIL image or an array. Images of more than 8 bits are scaled by their bit
    depth, or so that `value_range` runs from black to white.
    """
    return decode(source, None, value_range).pixels


def decode(source: Source, size: Size | None, value_range: ValueRange | None = None, channels: int = 3) -> Decoded:
    """`read_image`, with the whole picture stretched to `size`."""
    if isinstance(source, np.ndarray):
        return _decode_array(source, size, value_range, channels)
    with _opened(source) as image:
        original, profile = (image.height, image.width), image.info.get("icc_profile")
        if size and image is not source:  # a JPEG decodes at up to an eighth of its side, but no less than twice ours
            image.draft(None, (2 * max(size),) * 2)
        image, extremes = _eight_bits(image, source, value_range)
        if (orientation := image.getexif().get(ExifTags.Base.Orientation, 1)) != 1:
            image, original = ImageOps.exif_transpose(image), original[::-1] if orientation in _TURNED else original
        pixels = np.array(_to_srgb(_resized(_opaque(image), size), profile))
    return Decoded(to_channels(pixels, channels), original, extremes)


def copy_of(image: Image.Image) -> Image.Image:
    """A copy that decodes as the image does now, whatever becomes of it."""
    with _opened(image):
        copy = image.copy()
        if orientation := image.getexif().get(ExifTags.Base.Orientation):
            copy.getexif()[ExifTags.Base.Orientation] = orientation
    return copy


def measure(source: Source) -> Size:
    """The upright size, from the header alone."""
    with _opened(source) as image:
        # Pillow reports a TIFF's size upright already. The base class's `getexif` does not load a PNG to look.
        turned = image.format != "TIFF" and Image.Image.getexif(image).get(ExifTags.Base.Orientation) in _TURNED
        return (image.width, image.height) if turned else (image.height, image.width)


def to_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """Grey as colour or colour as grey (Pillow's luma), for one image or a batch."""
    have = pixels.shape[-1]
    if have == channels:
        return pixels
    if (have, channels) == (1, 3):
        return pixels.repeat(3, -1)
    if (have, channels) == (3, 1):
        return np.array(Image.fromarray(pixels.reshape(1, -1, 3)).convert("L")).reshape(*pixels.shape[:-1], 1)
    raise ImageError(f"it has {have} channel(s), and the model takes {channels}")


def _decode_array(array: np.ndarray, size: Size | None, value_range: ValueRange | None, channels: int) -> Decoded:
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4, channels) and array.shape[0] in (1, 3, 4, channels):
        array = array.transpose(1, 2, 0)
    if array.ndim not in (2, 3) or not array.size:
        raise ImageError(f"an image is height x width (x channels), not an array of shape {array.shape}")
    pixels = to_uint8(np.atleast_3d(array), value_range if array.dtype.kind != "f" else None)
    if pixels.shape[2] == 4 != channels:
        return decode(Image.fromarray(pixels), size, None, channels)
    if size and size != pixels.shape[:2]:
        planes = [_resized(Image.fromarray(plane), size) for plane in pixels.transpose(2, 0, 1)]
        pixels = np.dstack([np.asarray(plane) for plane in planes])
    return Decoded(to_channels(pixels, channels), (array.shape[0], array.shape[1]))


@cache
def _register_heif() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener()


@contextmanager
def _opened(source: Source) -> Iterator[Image.Image]:
    """The image, with whatever goes wrong while reading it turned into a reason fit for a user."""
    too_large = f"it is over the limit of {MAX_PIXELS:,} pixels"
    try:
        if isinstance(source, Image.Image):
            yield source
            return
        if not isinstance(source, (str, os.PathLike, bytes)):
            raise ImageError(f"a {type(source).__name__} is not a path, a PIL image or an array")
        _register_heif()
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ImageError(too_large)
            image.decodermaxblock = 1 << 24  # libjpeg slows down at the end of each block, and then needs the GIL
            yield image
    except ImageError:
        raise
    except Image.DecompressionBombError:
        raise ImageError(too_large) from None
    except UnidentifiedImageError:
        empty = source == b"" or (isinstance(source, (str, os.PathLike)) and not Path(source).stat().st_size)
        raise ImageError("the file is empty" if empty else "it is not an image in a known format") from None
    except Exception as error:  # Pillow's many decoders raise many kinds
        raise ImageError(getattr(error, "strerror", None) or f"it is damaged: {error}") from None


def _eight_bits(image: Any, source: Source, value_range: ValueRange | None) -> tuple[Image.Image, ValueRange | None]:
    """The loaded image, and its extremes if it had to be scaled down to 8 bits."""
    packing = _packing(image.tile[0]) if getattr(image, "tile", None) else ""
    if packing in ("L;2", "L;4") and image.info.get("transparency", 255) < 16:  # Pillow scales the pixels only
        image.info["transparency"] *= 255 // (2 ** int(packing[-1]) - 1)
    if image.mode.startswith(("I", "F")):
        values = np.atleast_3d(np.asarray(image))
    elif packing.startswith(("RGB;16", "RGBA;16")) and packing[-1] in "BLN" and image is not source:
        values = np.asarray(image).astype(np.uint16) << 8 | _low_bytes(source, packing)
    else:
        image.load()
        return image, None
    colour = np.nan_to_num(values[..., :3], posinf=0, neginf=0) if image.mode == "F" else values[..., :3]
    extremes = float(colour.min()), float(colour.max())
    if value_range is None:
        white = 4095 if packing == "I;12" else 65535 if image.mode != "F" else 1 if extremes[1] <= 1 else 255
        value_range = (0, white) if 0 <= extremes[0] <= extremes[1] <= white else extremes
    shallow = Image.fromarray(to_channels(to_uint8(colour, value_range), 3))
    if values.shape[2] == 4:
        shallow.putalpha(image.getchannel("A"))
    elif "transparency" in image.info:
        shallow.putalpha(Image.fromarray((colour != image.info["transparency"]).any(2)))
    shallow.info["exif"] = image.getexif().tobytes() if image.format != "TIFF" else b""
    return shallow, extremes


def _packing(tile: Any) -> str:
    packing = tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args
    return packing if isinstance(packing, str) else ""


def _low_bytes(source: Source, packing: str) -> np.ndarray:
    """Pillow keeps only the high bytes of 16-bit colour. Told the opposite byte order, it keeps the low ones."""
    big = packing[-1] == "B" or (packing[-1] == "N" and sys.byteorder == "big")
    swapped = packing[:-1] + ("L" if big else "B")
    with _opened(source) as image:
        file: Any = image
        file.tile = [t._replace(args=swapped if t.args == packing else (swapped, *t.args[1:])) for t in file.tile]
        return np.asarray(image)


def _opaque(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, BACKGROUND), image.convert("RGBA")).convert("RGB")
    return image if image.mode in ("RGB", "L", "CMYK") else image.convert("RGB")


def _resized(image: Image.Image, size: Size | None) -> Image.Image:
    return image.resize(size[::-1], Image.Resampling.BILINEAR) if size and size[::-1] != image.size else image


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    transform = _colour_transform(profile, image.mode) if profile and image.mode != "L" else None
    return transform.apply(image) if transform else image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(16)
def _colour_transform(profile: bytes, mode: str) -> Any:
    from PIL import ImageCms

    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "srgb" in ImageCms.getProfileDescription(source).lower():
            return None
        # Without its one-pixel cache a transform may be shared between threads.
        return ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (OSError, ImageCms.PyCMSError):  # viewers ignore a broken profile too
        return None
