"""Export a model, and check the file against it before keeping it."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nin.data.dataset import Images
from nin.data.images.decode import decode
from nin.data.listing import Listing
from nin.data.reading import Reading
from nin.errors import InputError, NinError
from nin.files import replacing, write_whole
from nin.inference.engine import Engine
from nin.inference.evaluation import evaluate, held_out, load_split, open_for
from nin.inference.onnx_engine import OnnxEngine
from nin.inference.seen import read_sketches
from nin.models.card import Card

if TYPE_CHECKING:
    from nin.models.model import Model

TOLERANCE = 1e-4


def export(model: "Model", engine: Engine, path: Path, int8: bool, data: Any) -> dict[str, Any]:
    """`engine` runs `model`."""
    suffix = path.suffix.lower()
    if suffix not in (".onnx", ".html", ".h5", ".safetensors"):
        raise InputError(f"Cannot tell a format from the name {path}. End it in .onnx, .html, .h5 or .safetensors.")
    if int8 != (data is not None) or (int8 and suffix not in (".onnx", ".html")):
        raise InputError("--int8 and --data go together, for .onnx or .html: quantising needs images to measure.")
    if suffix == ".html":
        return _export_page(model, engine, path, data)
    if suffix == ".safetensors":
        from nin.formats.safetensors import save_model

        save_model(model, path)
        return {}
    if suffix == ".h5":
        from nin.formats.keras_export import write_keras

        write_keras(model, path)
        return {}
    return _export_onnx(model, engine, path, data)


def _export_page(model: "Model", engine: Engine, path: Path, data: Any) -> dict[str, Any]:
    from nin.inference.web.page import check_fits_a_page, page
    from nin.inference.web.runtime import load_runtime

    check_fits_a_page(engine.card)
    runtime = load_runtime()
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "model.onnx")
        facts = _export_onnx(model, engine, file, data)
        write_whole(path, page(engine.card, file.read_bytes(), runtime))
    return facts


def _export_onnx(model: "Model", engine: Engine, path: Path, data: Any) -> dict[str, Any]:
    """With `data`, in int8."""
    from nin.formats.onnx import write_onnx
    from nin.inference.quantize import quantize

    listing = open_for(engine.card, data, Reading()) if data is not None else None
    test = held_out(engine, listing, read_sketches()) if listing else None
    with replacing(path) as temporary:
        write_onnx(model, temporary)
        facts: dict[str, Any] = {"largest_difference": _difference(engine, OnnxEngine(temporary))}
        if not facts["largest_difference"] <= TOLERANCE:
            raise NinError(
                f"The export differs from the model by {facts['largest_difference']:.2g}, so it was not kept."
            )
        if listing and test:
            facts |= quantize(temporary, *_images_to_choose_on(engine, listing))
            before, after = (evaluate(one, test) for one in (engine, OnnxEngine(temporary)))
            agreement = float((before.predicted == after.predicted).reshape(after.count, -1).all(1).mean())
            facts |= {"which": after.which, "count": after.count, "agreement": agreement}
            facts |= {"accuracy": before.accuracy, "int8_accuracy": after.accuracy}
    return facts


def _difference(engine: Engine, twin: OnnxEngine) -> float:
    """In the probabilities, and in the maps relative to their size, since a sure answer would hide an error."""
    probes = _probes(engine.card)
    (logits, maps), twin_maps = engine(probes), twin(probes)[1]
    errors = [np.abs(engine.card.task.probabilities(logits) - twin.probabilities(probes)).max()]
    if maps is not None:
        errors.append(np.abs(maps - twin_maps).max() / max(1, np.abs(maps).max()))
    return float(np.max(errors))


def _probes(card: Card) -> np.ndarray:
    """Random images, from smooth to rough."""
    spec, rng = card.architecture, np.random.default_rng(0)
    coarse = (rng.integers(256, size=(side, side, spec.channels), dtype=np.uint8) for side in (5, 6, 8, 12, 16))
    return np.stack([decode(image, spec.size, channels=spec.channels).pixels for image in coarse])


def _images_to_choose_on(engine: Engine, listing: Listing) -> tuple[Images, Images | None]:
    """Training images if the data has any, and its validation images: a split of their own, or those of the run."""
    card, split = engine.card, next(name for name in ("train", "val", "test") if name in listing.parts)
    dataset = load_split(listing, split, card)
    if "val" in listing.parts:
        held = dataset if split == "val" else load_split(listing, "val", card)
        validation = held.with_classes(card.classes).splits["val"]
    else:
        known = dataset.with_classes(card.classes).splits[split]
        validation = known.take(np.isin(known.fact("key"), engine.seen.get("val", [])))
    return dataset.splits[split], validation
