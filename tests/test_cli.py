import csv
import os

import numpy as np
import pytest
from helpers import blobs, cli, save, write_blobs
from PIL import Image

import nin
from nin.experiments.demo import SAMPLE, run_demo


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train nowhere --out {out}", "nowhere does not exist"),
        ("train {empty} --out {out}", "holds no images"),
        ("train {photos}/red --out {out}", "no class folders"),
        ("train {photos} --out {out} --arch nin-fats", "Did you mean 'nin-fast'"),
        ("train {photos} --out {out} --recipe slow", "Unknown recipe"),
        ("train {photos} --out {out} --size 0", "from 1 to 2048"),
        ("train {photos} --out {out} --size 99999x4", "from 1 to 2048"),
        ("train {photos} --out {out} --size 2 --arch nin", "too small"),
        ("train {photos} --out {out} --size 100 --recipe paper", "ZCA"),
        ("train {photos} --out {out} --epochs 0", "epochs"),
        ("train {photos} --out {out} --val 1", "val"),
        ("train {photos} --out {out} --lr nan", "lr"),
        ("train {photos} --out {out} --seed -1", "seed"),
        ("train {photos} --out {out} --device tpu", "no device"),
        ("train {photos} --out {out} --backbone resnet19", "no network"),
        ("train {photos} --out {out} --arch nin --init {run}", "only one"),
        ("train {photos} --out {run}", "holds a run already"),
        ("train {photos} --out {photos}", "not empty"),
        ("train {photos} --out {junk}", "Cannot keep a run"),
        ("eval nowhere {photos}", "nowhere does not exist"),
        ("eval {junk} {photos}", "damaged"),
        ("eval {empty} {photos}", "no model.safetensors"),
        ("predict {run} nowhere.jpg", "No such file"),
        ("predict {run} {empty}", "no images"),
        ("explain {run} {photos} --out {out} --class purple", "Unknown class"),
        ("summary nim", "Did you mean 'nin'"),
        ("export {run} {out}.pt", ".onnx"),
        ("export {run} {out}.onnx --int8", "--data"),
        ("reproduce nothing --out {out}", "Unknown experiment"),
        ("reproduce concept --scale 2 --out {out}", "--scale"),
    ],
)
def test_bad_input_exits_2_names_the_cause_and_leaves_nothing(command, cause, photos, run, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "junk").write_text("junk")
    places = {"out": tmp_path / "new" / "out", "empty": tmp_path / "empty", "junk": tmp_path / "junk"}
    outcome = cli(*(word.format(photos=photos, run=run, **places) for word in command.split()))
    assert (outcome.code, outcome.out) == (2, "") and cause in outcome.err.splitlines()[-1]
    assert not (tmp_path / "new").exists()


def test_train_says_what_it_chose_and_writes_nothing_among_the_images(tmp_path, small_toml):
    data = write_blobs(tmp_path / "data", 12)
    (data / "red" / "bad.jpg").touch()
    before = sorted(data.rglob("*"))
    for folder in (data, *data.iterdir()):
        folder.chmod(0o555)
    outcome = cli(
        "train", data, "--out", tmp_path / "run", "--epochs", 1, "--size", "12x20", "--flip", "--arch", small_toml
    )
    assert outcome.code == 0 and sorted(data.rglob("*")) == before
    assert all(text in outcome.err for text in ("bad.jpg", "12x20", "9 train, 3 val", ", mirror", "Epoch 1/1"))
    assert "report.html" in outcome.out


def test_eval_and_summary(run, photos):
    assert cli("eval", run, photos, "--json").json.items() >= {"accuracy": 1, "count": 30, "split": "val"}.items()
    assert "100.00% on 30 validation images" in cli("eval", run, photos).out
    assert cli("summary", "nin", "--json").json.items() >= {"parameters": 966_986, "macs": 222_486_528}.items()
    assert "block1.conv1" in cli("summary", run).out and "984,356" in cli("summary", "nin", "--classes", 100).out


def test_predict_reports_a_bad_file_and_goes_on(run, tmp_path):
    write_blobs(tmp_path, 3, size=(24, 40), seed=1)
    (tmp_path / "green" / "bad.jpg").write_text("text")
    (tmp_path / "notes.txt").touch()
    outcome = cli("predict", run, tmp_path, "--json")
    assert outcome.code == 1 and [line.get("label") for line in outcome.lines] == ["blue", "green", None, "red"]
    assert outcome.lines[2]["error"] and sum(outcome.lines[0]["probabilities"].values()) == pytest.approx(1)
    table = cli("predict", run, tmp_path / "red", "--top", 2, "--threshold", 1)
    assert table.code == 0 and table.out.startswith("unsure") and table.out.count("%") == 2


def test_text_stays_text_in_a_spreadsheet_and_a_terminal(run, tmp_path, monkeypatch):
    model = nin.load(run)
    model.module.card = model.card.replace(classes=("=1+1", "b", "c"))
    model.save(tmp_path / "m.safetensors")
    monkeypatch.chdir(tmp_path)
    names = ["=사진,\x1b[2J.png" if os.name == "posix" else "=사진,.png", "@b.png"]
    for name in names:
        save(tmp_path / name, blobs(1, (24, 40))[0][0])
    assert cli("predict", "m.safetensors", *names, "--csv", "out.csv").code == 0
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert [(row["path"], row["label"]) for row in rows] == [(f"'{name}", "'=1+1") for name in names]
    assert "\x1b" not in cli("predict", "m.safetensors", names[0]).out


def test_csv_never_takes_the_place_of_an_image(run, tmp_path):
    first, second = (tmp_path / name for name in ("a.JPG", "b.jpg"))
    for path in (first, second):
        save(path, blobs(1)[0][0])
    outcome = cli("predict", run, "--csv", first, second)
    assert outcome.code == 2 and "is an image" in outcome.err and first.read_bytes() == second.read_bytes()


@pytest.mark.skipif(os.name != "posix", reason="needs links and named pipes")
def test_csv_goes_through_a_link_or_a_pipe(run, tmp_path):
    save(image := tmp_path / "a.png", blobs(1)[0][0])
    (link := tmp_path / "link.csv").symlink_to("real.csv")
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    assert [cli("predict", run, image, "--csv", path).code for path in (link, pipe)] == [0, 0]
    assert link.is_symlink() and pipe.is_fifo() and b"a.png" in link.read_bytes() == os.read(reader, 4096)
    os.close(reader)


def test_save_does_not_pass_for_another_format(run, tmp_path):
    with pytest.raises(nin.InputError, match="export"):
        nin.load(run).save(tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_the_demo(tmp_path):
    evaluation, folder = run_demo(tmp_path / "demo", epochs=1)
    assert evaluation.count == 1000 and evaluation.accuracy > 0.7 and SAMPLE.stat().st_size < 3_000_000
    assert np.asarray(Image.open(folder / "maps.png")).std() > 30
    assert cli("predict", folder, folder / "example.png").code == 0
