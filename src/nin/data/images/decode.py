"""The one decoder. Training, prediction and overlays all get their pixels here."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from nin.data.images.depth import Levels, ValueRange, array_range, file_range, levels_of, to_uint8
from nin.data.images.tiff import Tiff, is_tiff, read_tiff, tiff_size
from nin.data.images.tones import Ink, Tones, ink_of, misfit
from nin.errors import ImageError

MAX_PIXELS = 160_000_000
LOSSLESS, OTHER_CODEC = 0, 65535  # between them lie JPEG files, by the coarseness of their tables
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "HEIF", "PPM", "JPEG2000")
_AS_IT_COMES = Tones()
_BITS_PER_SAMPLE = 258
_TURNED = (5, 6, 7, 8)  # the EXIF orientations that swap height and width

Source = str | os.PathLike | bytes | Image.Image | np.ndarray
Size = tuple[int, int]  # height, width

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is enforced instead


class Decoded(NamedTuple):
    pixels: np.ndarray  # uint8, height x width x channels
    size: Size  # of the upright original
    levels: Levels | None = None  # if it had more than 8 bits
    ink: Ink = Ink.OPAQUE
    loss: int = LOSSLESS


class _Unopened(Exception):
    """A TIFF file that is for tifffile to read."""


def read_image(source: Source, value_range: ValueRange | None = None) -> np.ndarray:
    """An image as a viewer shows it: uint8, height x width x 3, upright, in sRGB, with white behind any transparency.

    `source` is a path, a file's bytes, a PIL image or an array. Images of more than 8 bits are scaled by their bit
    depth, or so that `value_range` runs from black to white.
    """
    return decode(source, None, Tones(value_range)).pixels


def decode(
    source: Source, size: Size | None, tones: Tones = _AS_IT_COMES, channels: int = 3, rough: bool = False
) -> Decoded:
    """`read_image`, with the whole picture stretched to `size`. A `rough` JPEG is quicker, but not for a model."""
    if isinstance(source, np.ndarray):
        return _decode_array(source, size, tones, channels)
    try:
        with _opened(source) as image:
            original, profile, loss = (image.height, image.width), image.info.get("icc_profile"), _loss(image)
            if size and rough and image.format == "JPEG":
                image = _roughly(image, size)
            elif (
                size and image is not source
            ):  # a JPEG decodes at up to an eighth of its side, but at twice ours or more
                image.draft(None, (2 * max(size),) * 2)
            image, levels = _eight_bits(image, source, tones.value_range)
            if (orientation := image.getexif().get(ExifTags.Base.Orientation, 1)) != 1:
                image = ImageOps.exif_transpose(image)
                original = original[::-1] if orientation in _TURNED else original
            image, ink = _opaque(image, tones.backdrop)
            pixels = np.array(_to_srgb(_resized(image, size), profile))
    except _Unopened:
        image, levels = _deep_tiff(source, tones.value_range)
        return decode(image, size, tones, channels)._replace(levels=levels)
    return Decoded(to_channels(pixels, channels), original, levels, ink, loss)


def _roughly(jpeg: Image.Image, size: Size) -> Image.Image:
    """Decoded at the smallest scale that is no smaller than `size`."""
    is_turned = jpeg.getexif().get(ExifTags.Base.Orientation) in _TURNED
    wanted = size if is_turned else size[::-1]
    drafted = jpeg.draft(None, wanted)
    return jpeg.resize(wanted, Image.Resampling.BILINEAR, drafted[1] if drafted else None)


def rough_is_quicker(original: Size, size: Size) -> bool:
    """Whether a JPEG would decode at a smaller scale. Tiny and huge ones decode alike either way."""
    usual = min(original) // (2 * max(size))
    rough = min(original[0] // size[0], original[1] // size[1])
    return any(usual < scale <= rough for scale in (2, 4, 8))


def decode_for_model(source: Source, size: Size | None, tones: Tones, channels: int) -> Decoded:
    """`decode`, but an image that these tones would spoil is an error."""
    decoded = decode(source, size, tones, channels)
    if reason := misfit(decoded.levels, decoded.ink, tones):
        raise ImageError(reason)
    return decoded


def copy_of(image: Image.Image) -> Image.Image:
    """A copy that decodes as the image does now, whatever becomes of it."""
    with _opened(image):
        copy = image.copy()
        if orientation := image.getexif().get(ExifTags.Base.Orientation):
            copy.getexif()[ExifTags.Base.Orientation] = orientation
    return copy


def measure(source: Source) -> Size:
    """The upright size, from the header alone."""
    try:
        with _opened(source) as image:
            height, width, orientation = image.height, image.width, 1
            # Pillow reports a TIFF's size upright already. The base class's `getexif` does not load a PNG to look.
            if image.format != "TIFF":
                orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except _Unopened:
        height, width, orientation = _measure_tiff(source)
    return (width, height) if orientation in _TURNED else (height, width)


def raw_sample(source: Source, side: int = 64) -> np.ndarray:
    """Brightness at a grid of single pixels, with nothing blended, and no values merged."""
    try:
        with _opened(source) as image:
            return np.asarray(image.resize((side, side), Image.Resampling.NEAREST).convert("F"))
    except _Unopened:
        values = _read_deep_tiff(source).colour.mean(2, np.float32)
        return raw_sample(Image.fromarray(np.nan_to_num(values)), side)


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


def _decode_array(array: np.ndarray, size: Size | None, tones: Tones, channels: int) -> Decoded:
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4, channels) and array.shape[0] in (1, 3, 4, channels):
        array = array.transpose(1, 2, 0)
    if array.ndim not in (2, 3) or not array.size:
        raise ImageError(f"an image is height x width (x channels), not an array of shape {array.shape}")
    if array.dtype.kind not in "biuf":
        raise ImageError(f"pixels must be numbers, not {array.dtype}")
    pixels, levels = np.atleast_3d(array), None
    if array.dtype != np.uint8:
        rows = levels_of(array[None])
        value_range = array_range(array.dtype, rows, tones.value_range)
        pixels = to_uint8(pixels, value_range)
        if array.dtype == np.uint16 or value_range == tones.value_range:
            levels = Levels(*rows[0].tolist())
    if pixels.shape[2] == 4 != channels:
        return decode(Image.fromarray(pixels), size, tones, channels)._replace(levels=levels)
    if size and size != pixels.shape[:2]:
        planes = [_resized(Image.fromarray(plane), size) for plane in pixels.transpose(2, 0, 1)]
        pixels = np.dstack([np.asarray(plane) for plane in planes])
    return Decoded(to_channels(pixels, channels), (array.shape[0], array.shape[1]), levels)


@cache
def _register_heif() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener()


def _too_large() -> ImageError:
    return ImageError(f"it is over the limit of {MAX_PIXELS:,} pixels")


@contextmanager
def _explained() -> Iterator[None]:
    """Turn whatever goes wrong while reading an image into a reason fit for a user."""
    try:
        yield
    except (ImageError, _Unopened):
        raise
    except Image.DecompressionBombError:
        raise _too_large() from None
    except Exception as error:  # the many decoders raise many kinds
        raise ImageError(getattr(error, "strerror", None) or f"it is damaged: {error}") from None


@contextmanager
def _opened(source: Source) -> Iterator[Image.Image]:
    with _explained():
        if isinstance(source, Image.Image):
            yield source
            return
        if not isinstance(source, (str, os.PathLike, bytes)):
            raise ImageError(f"a {type(source).__name__} is not a path, a PIL image or an array")
        _register_heif()
        try:
            image: Any = Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=FORMATS)
        except UnidentifiedImageError:
            if is_tiff(source):
                raise _Unopened from None
            empty = source == b"" or (not isinstance(source, bytes) and not Path(source).stat().st_size)
            raise ImageError("the file is empty" if empty else "it is not an image in a known format") from None
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise _too_large()
            if image.format == "TIFF" and np.max(image.tag_v2.get(_BITS_PER_SAMPLE, 1)) > 8:
                raise _Unopened
            image.decodermaxblock = 1 << 24  # libjpeg slows down at the end of each block, and then needs the GIL
            yield image


def _loss(image: Any) -> int:
    if image.format in ("JPEG", "MPO"):
        return min(sum(next(iter(image.quantization.values()), [1])), OTHER_CODEC - 1)
    return OTHER_CODEC if image.format in ("WEBP", "AVIF", "HEIF", "JPEG2000") else LOSSLESS


def _measure_tiff(source: Any) -> tuple[int, int, int]:
    with _explained():
        height, width, orientation = tiff_size(source)
    if height * width > MAX_PIXELS:
        raise _too_large()
    return height, width, orientation


def _read_deep_tiff(source: Any) -> Tiff:
    _measure_tiff(source)
    with _explained():
        return read_tiff(source)


def _deep_tiff(source: Source, value_range: ValueRange | None) -> tuple[Image.Image, Levels | None]:
    tiff = _read_deep_tiff(source)
    with _explained():
        pixels, levels = tiff.colour, None
        if pixels.dtype != np.uint8:
            pixels, levels = _scaled(pixels, value_range, tiff.bits)
        image = Image.fromarray(to_channels(255 - pixels if tiff.zero_is_white else pixels, 3))
        if tiff.alpha is not None:
            image.putalpha(Image.fromarray(to_uint8(tiff.alpha, (0, 1))))
        image.getexif()[ExifTags.Base.Orientation] = tiff.orientation
    return image, levels


def _scaled(values: np.ndarray, value_range: ValueRange | None, bits: int = 16) -> tuple[np.ndarray, Levels]:
    levels = Levels(*levels_of(values[None])[0].tolist())
    return to_uint8(values, value_range or file_range(levels, bits)), levels


def _eight_bits(image: Any, source: Source, value_range: ValueRange | None) -> tuple[Image.Image, Levels | None]:
    """The loaded image, and its levels if it had to be scaled down to 8 bits."""
    packing = _packing(image.tile[0]) if getattr(image, "tile", None) else ""
    if packing in ("L;2", "L;4") and image.info.get("transparency", 255) < 16:  # Pillow scales the pixels only
        image.info["transparency"] *= 255 // (2 ** int(packing[-1]) - 1)
    if image.mode.startswith(("I", "F")):
        values = np.atleast_3d(np.asarray(image))
    elif packing in ("RGB;16B", "RGBA;16B") and image is not source:
        values = np.asarray(image).astype(np.uint16) << 8 | _low_bytes(source, packing)
    else:
        image.load()
        return image, None
    colour = values[..., :3]
    pixels, levels = _scaled(colour, value_range, 12 if packing == "I;12" else 16)
    shallow = Image.fromarray(to_channels(pixels, 3))
    if values.shape[2] == 4:
        shallow.putalpha(image.getchannel("A"))
    elif "transparency" in image.info:
        shallow.putalpha(Image.fromarray((colour != image.info["transparency"]).any(2)))
    shallow.info["exif"] = image.getexif().tobytes() if image.format != "TIFF" else b""
    return shallow, levels


def _packing(tile: Any) -> str:
    packing = tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args
    return packing if isinstance(packing, str) else ""


def _low_bytes(source: Source, packing: str) -> np.ndarray:
    """Pillow keeps only the high bytes of 16-bit colour. Told the opposite byte order, it keeps the low ones."""
    swapped = packing[:-1] + "L"
    with _opened(source) as image:
        file: Any = image
        file.tile = [t._replace(args=swapped if t.args == packing else (swapped, *t.args[1:])) for t in file.tile]
        return np.asarray(image)


def _opaque(image: Image.Image, backdrop: int) -> tuple[Image.Image, Ink]:
    if not image.has_transparency_data:
        return image if image.mode in ("RGB", "L", "CMYK") else image.convert("RGB"), Ink.OPAQUE
    drawn = image.convert("RGBA")
    ink = ink_of(np.asarray(drawn.reduce(max(1, min(drawn.size) // 128))))
    return Image.alpha_composite(Image.new("RGBA", image.size, (backdrop,) * 3), drawn).convert("RGB"), ink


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
