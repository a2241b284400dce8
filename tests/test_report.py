"""The report, as a real browser lays it out."""

import json
import os
import re
import shutil
import subprocess
from urllib.parse import unquote

import numpy as np
import pytest
from helpers import SMALL, blobs, save, untrained

import nin
from nin.report.page import report_on

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
PROBE = """<script>addEventListener("load", () => { document.title = "FACTS" + encodeURIComponent(JSON.stringify({
    text: document.body.innerText,
    broken: [...document.images].filter(image => !image.naturalWidth).length,
    images: document.images.length,
    lines: document.querySelectorAll("polyline").length,
    rows: document.querySelectorAll("#classes tbody tr").length,
    injected: document.querySelectorAll("blink").length,
    overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
    height: document.documentElement.scrollHeight,
})) })</script>"""

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


def rendered(path):
    page = path.read_text(encoding="utf-8")
    assert not re.search(r'(src|href)="(?!data:)', page)
    probed = path.with_name("probed.html")
    probed.write_text(page.replace("<head>", "<head><meta charset=utf-8>" + PROBE), encoding="utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --window-size=1100,900 --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [CHROMIUM, *flags.split(), f"--user-data-dir={path.parent / 'profile'}", probed.as_uri()]
    dom = subprocess.run(command, check=True, capture_output=True, text=True, timeout=120).stdout
    return json.loads(unquote(re.search("<title>FACTS(.*?)</title>", dom)[1]))


def test_a_training_report_with_awkward_names(tmp_path):
    names = ("<blink>x", "고양이 & {{ 1 + 1 }}")
    for i, image in enumerate(blobs(40)[0]):  # the labels are unrelated to the images, so there are mistakes
        save(tmp_path / "data" / names[i % 2] / f"<blink>{i}.png", image)
    (tmp_path / "data" / names[0] / "<blink>bad.jpg").touch()
    nin.train(tmp_path / "data", out=tmp_path / "run", arch=SMALL, epochs=2, val=0.5)
    facts = rendered(tmp_path / "run" / "report.html")
    for text in (*names, "<blink>bad.jpg", "taken for", "95% interval", "Calibration", "2 epochs"):
        assert text in facts["text"]
    assert facts["images"] and (facts["broken"], facts["injected"], facts["overflow"]) == (0, 0, 0)
    assert (facts["rows"], facts["lines"]) == (2, 6)


def test_a_thousand_classes_stay_readable(tmp_path):
    model = untrained(SMALL.replace(classes=1000, size=(8, 8)))
    x = np.random.default_rng(0).integers(256, size=(2000, 8, 8, 3), dtype=np.uint8)
    report_on(model, model.evaluate(x, np.array(model.classes * 2)), tmp_path / "report.html")
    facts = rendered(tmp_path / "report.html")
    assert (facts["rows"], facts["broken"], facts["overflow"]) == (1000, 0, 0) and facts["height"] < 5000
    assert (tmp_path / "report.html").stat().st_size < 1_000_000


def test_a_report_on_what_is_present(tmp_path):
    x, y, _ = blobs(60, classes=2)
    model = nin.train(x, np.array(["<blink>", "good"])[y], arch=SMALL, epochs=4, batch_size=8)
    result = model.evaluate(blobs(20, seed=1, classes=2)[0], ["good"] * 4 + ["<blink>"] * 6 + ["<blink>", "good"] * 5)
    report_on(model, result, tmp_path / "report.html")
    facts = rendered(tmp_path / "report.html")
    assert (result.misses, result.false_alarms) == (3, 2) and "missed 3 of 11, with 2 false alarms in 9" in facts[
        "text"
    ]
    assert (facts["images"], facts["broken"], facts["injected"], facts["overflow"]) == (10, 0, 0, 0)
    assert "Recall (ROC)" in facts["text"]
