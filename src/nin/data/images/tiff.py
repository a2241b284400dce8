"""TIFF files of more than 8 bits or of many bands, which Pillow opens wrongly or not at all."""

import io
import logging
import os
from typing import Any, NamedTuple

import numpy as np

_ORIENTATION = 274
_MAX_BYTES = 2 << 30


class Tiff(NamedTuple):
    colour: np.ndarray  # height x width x 1 or 3
    alpha: np.ndarray | None  # from 0 to 1
    bits: int
    zero_is_white: bool
    orientation: int  # as in EXIF


def is_tiff(source: str | os.PathLike | bytes) -> bool:
    if not isinstance(source, bytes):
        with open(source, "rb") as file:  # noqa: PTH123
            source = file.read(4)
    return source[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def _opened(source: str | os.PathLike | bytes) -> Any:
    import tifffile

    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # what matters is raised, and reported for its file
    return tifffile.TiffFile(io.BytesIO(source) if isinstance(source, bytes) else source)


def tiff_size(source: str | os.PathLike | bytes) -> tuple[int, int, int]:
    """The stored height and width, and the orientation."""
    with _opened(source) as file:
        page = file.pages.first
        return page.imagelength, page.imagewidth, int(page.tags.valueof(_ORIENTATION, 1))


def read_tiff(source: str | os.PathLike | bytes) -> Tiff:
    """The first page. Of several bands, the first three are red, green and blue; of two, the first is grey."""
    with _opened(source) as file:
        page = file.pages.first
        if page.nbytes > _MAX_BYTES:
            raise ValueError(f"it unpacks to more than the limit of {_MAX_BYTES >> 30} GiB")
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # separate bands x height x width x joined bands
        orientation = int(page.tags.valueof(_ORIENTATION, 1))
    bands = np.moveaxis(planes, 0, -1).reshape(*planes.shape[1:3], -1)
    kind, extras = page.photometric.name, [extra.name for extra in page.extrasamples]
    bits = min(int(np.max(page.bitspersample)), 16)
    if kind == "PALETTE":
        bands, bits = page.colormap.T[bands[..., 0]], 16
    elif kind == "SEPARATED":
        paper = 1 - bands[..., :4] / (2**bits - 1)
        bands = (paper[..., :3] * paper[..., 3:] * (2**bits - 1)).round().astype(bands.dtype)
    alpha = None
    if extras and extras[-1] in ("ASSOCALPHA", "UNASSALPHA") and bands.shape[2] in (2, 4):
        bands, alpha = bands[..., :-1], _opacity(bands[..., -1], bits)
        if extras[-1] == "ASSOCALPHA" and alpha is not None:
            bands = (bands / np.where(alpha > 0, alpha, 1)[..., None]).astype(bands.dtype)
    colour = bands[..., :3] if bands.shape[2] >= 3 else bands[..., :1]
    return Tiff(colour, alpha, bits, kind == "MINISWHITE", orientation)


def _opacity(band: np.ndarray, bits: int) -> np.ndarray | None:
    """Some writers call any fourth band alpha. One that is nowhere opaque is a measurement, such as infrared."""
    opaque = 1 if band.dtype.kind == "f" else 2**bits - 1
    return band / opaque if band.max() == opaque else None
