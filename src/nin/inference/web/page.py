"""Put an ONNX file, its runtime and what the page must know of the model into one HTML file."""

import base64
import gzip

import jinja2

from nin.errors import InputError
from nin.inference.maps import ABSENT_HEAT, ODDS_DEPTH
from nin.inference.pictures import palette
from nin.inference.web.runtime import Runtime
from nin.models.card import Card


def check_fits_a_page(card: Card) -> None:
    if card.architecture.channels not in (1, 3):
        raise InputError(
            f"A browser reads grey or colour images, and this model takes {card.architecture.channels} channels."
        )
    if card.value_range:
        raise InputError("A browser reads 8 bits a channel, and this model was trained on images with more.")


def page(card: Card, onnx: bytes, runtime: Runtime) -> bytes:
    spec, task = card.architecture, card.task
    model = {
        "classes": card.classes,
        "size": spec.size,
        "channels": spec.channels,
        "backdrop": card.backdrop,
        "kind": task.kind,
        "background": task.background,
        "thresholds": [task.threshold(i) for i in range(spec.classes)],
        "grid": {"offset": card.grid.offset, "stride": card.grid.stride} if card.grid else None,
        "palette": palette().ravel().tolist(),
        "oddsDepth": ODDS_DEPTH,
        "absentHeat": ABSENT_HEAT,
    }
    parts = {"onnx": onnx, "script": runtime.script, "wasm": runtime.wasm}
    packed = {name: base64.b64encode(gzip.compress(content, 6, mtime=0)).decode() for name, content in parts.items()}
    environment = jinja2.Environment(loader=jinja2.PackageLoader("nin.inference.web", "."), autoescape=True)
    return environment.get_template("page.html").render(card=card, model=model, packed=packed).encode()
