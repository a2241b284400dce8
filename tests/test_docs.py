"""Run the manual's examples, on small data."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import blobs, cli, save, write_blobs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_and_links(page, run, tmp_path, monkeypatch):
    text = page.read_text(encoding="utf-8")
    assert all((page.parent / link).exists() for link in re.findall(r"\]\((?!http)([^)#]+)", text))
    monkeypatch.chdir(tmp_path)
    for folder, names in (
        ("photos", ("blue", "green")),
        ("other-photos", ("a", "b")),
        ("new", ("c",)),
        ("parts", ("good", "pit")),
    ):
        write_blobs(tmp_path / folder, 16, names)
    for name in ("photo.jpg", "large.jpg"):
        save(tmp_path / name, blobs(1, (48, 80))[0][0])
    if "--out run" not in text:
        shutil.copytree(run, "run")
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(code, {})
        elif language == "toml":
            Path(code.split()[1]).write_text(code)
        elif language == "sh":
            for words in (shlex.split(line, comments=True) for line in code.splitlines() if line.startswith("nin ")):
                if "--backbone" not in words:  # it would download weights
                    outcome = cli(
                        *("red" if w == "cat" else w for w in words[1:]), *["--epochs", 1] * ("train" in words)
                    )
                    assert outcome.code == 0, outcome.err
