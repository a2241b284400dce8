"""`demo.html`, in a real browser."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import SMALL, blobs, save, untrained
from PIL import Image
from playwright.sync_api import sync_playwright

import nin
from nin.inference.classifier import Classifier
from nin.inference.torch_engine import TorchEngine
from nin.models.model import Model
from nin.models.table import for_task
from nin.tasks.task import Task

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
CACHE = Path(sys.prefix, "nin-cache")
CLASSES = ("</script><blink>", "a & b", "{{ c }}")

pytestmark = pytest.mark.skipif(not (CHROMIUM and CACHE.exists()), reason="needs Chromium, and `make test`'s set-up")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        camera = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=camera)


def classifier(task, channels):
    plain = untrained(SMALL.replace(size=(20, 28), channels=channels, classes=3)).module
    spec = for_task(plain.card.architecture, task)
    model = Model.create(plain.card.replace(architecture=spec, classes=CLASSES, task=task))
    model.load_state_dict(plain.state_dict())
    return Classifier(TorchEngine(model, plain.preprocess.standardize.mean.device))


@pytest.mark.parametrize(
    ("task", "channels"),
    [
        (Task(), 3),
        (Task(kind="background", background=1, thresholds=(0.999,) * 3), 1),
        (Task(kind="labels", thresholds=(0.001, 0.999, 0.001)), 3),
    ],
)
def test_the_page_gives_the_answers_and_maps_of_predict(task, channels, browser, tmp_path, monkeypatch):
    monkeypatch.setenv("NIN_CACHE", str(CACHE))
    model = classifier(task, channels)
    model.export(tmp_path / "demo.html")
    sideways = Image.Exif()
    sideways[0x0112] = 6
    paths = [
        save(tmp_path / "<blink>.png", np.kron(blobs(1, (28, 42))[0][0], np.ones((10, 10, 1), np.uint8))),
        save(tmp_path / "small.png", blobs(2, (9, 11))[0][1]),
        save(tmp_path / "turned.jpg", blobs(3, (40, 30))[0][2], exif=sideways, quality=100, subsampling=0),
    ]
    (tmp_path / "broken.png").write_text("no picture")

    page, requests = browser.new_page(viewport={"width": 360, "height": 700}), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "demo.html").as_uri())
    page.set_input_files("#files", [*paths, tmp_path / "broken.png"])
    assert page.locator(".concern").inner_text().startswith("broken.png got no answer")
    cards, predictions = page.locator(".answer").all()[::-1], model.predict(paths)
    for card, prediction in zip(cards, predictions, strict=True):
        assert card.locator("h2").inner_text() == prediction.label.replace("|", ", ")
        rows = card.locator(".class").evaluate_all("rows => rows.map(row => [row.firstChild.data, +row.value])")
        assert dict(rows) == pytest.approx(prediction.probabilities, abs=2e-3)
    drawn = cards[0].locator("canvas").evaluate("c => c.getContext('2d').getImageData(0, 0, 420, 280).data.join()")
    pixels = np.array(drawn.split(","), int).reshape(280, 420, 4)[..., :3]
    assert np.abs(pixels - np.asarray(predictions[0].overlay())).mean() < 1

    page.click("#camera")
    assert page.get_by_text("The camera", exact=True).inner_text() == "The camera"
    assert page.locator("blink").count() == 0 and page.evaluate("document.documentElement.scrollWidth") == 360
    assert all(url.startswith(("file:", "blob:")) for url in requests)
    page.close()


def test_a_model_that_no_browser_can_feed_is_refused(tmp_path):
    with pytest.raises(nin.InputError, match="5 channels"):
        untrained(SMALL.replace(channels=5)).export(tmp_path / "demo.html")
