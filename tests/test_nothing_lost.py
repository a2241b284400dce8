"""Files, runs and answers that must survive what people really do."""

import io
import os
import shutil
import struct
import subprocess
import sys
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from helpers import COLOURS, SMALL, blobs, cli, probabilities, save, write_blobs
from PIL import ExifTags, Image, ImageSequence

import nin
from nin.data import dataset
from nin.data.sources import open_source
from nin.kernels.cpu.arrays import kernel
from nin.tasks.calibration import unsmoothing_temperature


@pytest.fixture
def work(run, tmp_path, monkeypatch):
    """A run, a copy of its model, and photos with a table among them."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run, "run")
    shutil.copy("run/model.safetensors", "m.safetensors")
    photos = write_blobs(tmp_path / "photos", 6, seed=4)
    rows = [f"{path.relative_to(photos)},{path.parent.name}" for path in photos.glob("*/*")]
    (photos / "labels.csv").write_text("\n".join(["path,label", *rows]))
    (tmp_path / "link.html").symlink_to("photos/labels.csv")
    return tmp_path


@pytest.mark.parametrize(
    "command",
    [
        "eval run photos/labels.csv --report photos/labels.csv",
        "eval run photos/labels.csv --report link.html",
        "eval run photos/labels.csv --report photos/red/4-2.png",
        "eval run photos --report photos/labels.csv",
        "eval run photos --report run/settings.json",
        "predict m.safetensors photos --csv m.safetensors",
        "predict run photos --csv photos/../run/model.safetensors",
        "predict run photos --csv photos/labels.csv",
        "export run run/model.safetensors",
        "export run run/checkpoint.safetensors",
        "import m.safetensors m.safetensors",
    ],
)
def test_no_output_replaces_an_input(work, command):
    def contents():
        return {path: path.read_bytes() for path in work.rglob("*") if path.is_file()}

    before, outcome = contents(), cli(*command.split())
    assert outcome.code == 2 and "Choose another" in outcome.err and contents() == before


@pytest.mark.parametrize(
    "command",
    [
        "eval run photos --report run/report.html",
        "predict run photos --csv photos/out.csv",
        "export run run/a.safetensors",
    ],
)
def test_an_earlier_output_is_replaced(work, command):
    assert [cli(*command.split()).code for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
@pytest.mark.parametrize("size", [(24, 40), (48, 80)])
def test_a_camera_that_refills_one_buffer(run, kind, size):
    model, frames = nin.load(run), blobs(9, size, seed=2)[0]

    def camera():
        buffer = kind(frames[0])
        for frame in frames:
            buffer[:] = kind(frame)
            yield buffer

    streamed = list(model.stream(camera()))
    assert [p.label for p in streamed] == [p.label for p in model.predict(frames)]
    assert all((p.image() == frame).all() for p, frame in zip(streamed, frames, strict=True))


def test_the_frames_of_one_file(run, tmp_path):
    model = nin.load(run)
    frames = [Image.fromarray(x).resize((800, 480)) for x in blobs(9, (24, 40), seed=2)[0]]
    frames[0].save(tmp_path / "clip.tif", save_all=True, append_images=frames[1:])
    with Image.open(tmp_path / "clip.tif") as clip:
        assert [p.label for p in model.stream(ImageSequence.Iterator(clip))] == list(COLOURS) * 3


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_a_streamed_image_is_still_upright(run, tmp_path, name):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    path = save(tmp_path / name, blobs(1, (40, 24))[0][0], exif=exif)
    with Image.open(path) as image:
        (streamed,) = nin.load(run).stream(iter([image]))
    assert (streamed.image() == nin.read_image(path)).all()


def test_answers_follow_changes_to_the_network(run, photos, tmp_path):
    model, x = nin.load(run), blobs(3, (24, 40), seed=2)[0]
    weight = model.network.class_layer.weight
    for turns in (1, 2):
        weight.data = weight.data.roll(1, 0)
        assert [p.label for p in model.predict(x)] == np.roll(list(COLOURS), -turns).tolist()
    weight.data = weight.data.roll(1, 0)
    assert model.evaluate(photos).accuracy == 1
    weight.data *= 0.5
    model.export(tmp_path / "m.onnx")
    assert probabilities(nin.load(tmp_path / "m.onnx"), x) == pytest.approx(probabilities(model, x), abs=1e-4)


def test_without_validation_a_sure_answer_passes_a_threshold():
    model = nin.train(*blobs(96)[:2], arch=SMALL, epochs=40, batch_size=16, val=0)
    labels = [p.label for p in model.predict(blobs(30, seed=1)[0], threshold=0.9)]
    assert labels.count("unsure") <= 3 and model.card.temperature == unsmoothing_temperature(0.2, 3)


@pytest.mark.parametrize(("smoothing", "classes"), [(0.2, 2), (0.1, 10), (0.2, 1000)])
def test_the_surest_smoothed_answer_becomes_99_in_100(smoothing, classes):
    target = torch.full((classes,), smoothing / classes)
    target[0] += 1 - smoothing
    answer = (target.log() / unsmoothing_temperature(smoothing, classes)).softmax(0)
    assert answer[0].item() == pytest.approx(0.99, abs=1e-4) and unsmoothing_temperature(0, classes) == 1


def test_a_folder_that_was_away_while_it_was_read_is_read_next_time(tmp_path):
    listing = open_source(root := write_blobs(tmp_path / "data", 6))
    (root / "red").rename(root / "away")
    assert len(dataset.load(listing, (16, 16)).skipped) == 2
    (root / "away").rename(root / "red")
    assert not dataset.load(open_source(root), (16, 16)).skipped


def test_a_zip_with_windows_names(tmp_path):
    content = save(tmp_path / "a.png", blobs(1)[0][0]).read_bytes()
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in ("K?se/a.png", "Brot/a.png"):
            archive.writestr(name, content)
    (tmp_path / "a.zip").write_bytes(buffer.getvalue().replace(b"K?se/", "Käse/".encode("cp850")))
    assert open_source(tmp_path / "a.zip").classes == ("Brot", "Käse")


def test_a_tar_keeps_its_hard_links_and_needs_no_filter(tmp_path, monkeypatch):
    root = write_blobs(tmp_path / "data", 3)
    os.link(root / "red" / "0-2.png", root / "red" / "again.png")
    archive = shutil.make_archive(tmp_path / "a", "gztar", root)
    monkeypatch.delattr(tarfile.TarFile, "extract")
    assert nin.inspect(archive).splits["train"] == {"blue": 1, "green": 1, "red": 2}


@pytest.mark.parametrize(("name", "link"), [("../out.png", ""), ("a/b.png", "../../secret")])
def test_a_tar_cannot_reach_outside_itself(tmp_path, name, link):
    member = tarfile.TarInfo(name)
    if link:
        member.type, member.linkname = tarfile.LNKTYPE, link
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.addfile(member)
    with pytest.raises(nin.InputError, match="would lie outside it"):
        open_source(tmp_path / "a.tar")


def test_many_copies_make_a_short_line(tmp_path):
    root = write_blobs(tmp_path, 3)
    for i in range(50):
        shutil.copy(root / "red" / "0-2.png", root / "red" / f"copy{i}.png")
    (line,) = [line for line in cli("inspect", root).out.splitlines() if " = " in line]
    assert line.count(" = ") == 3 and line.endswith("and 47 more")


@pytest.mark.skipif(os.name != "posix", reason="closes a file descriptor")
def test_a_run_outlives_whoever_was_reading(photos, small_toml, tmp_path):
    command = [sys.executable, "-m", "nin", "train", photos, "--arch", small_toml, "--epochs", "1", "--out", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        process.stdout.readline()
        process.stdout.close()
    assert process.returncode == 0 and nin.load(tmp_path).classes == tuple(COLOURS)
    closed = subprocess.run([sys.executable, "-m", "nin", "--version"], preexec_fn=lambda: os.close(1))
    assert closed.returncode == 0


@pytest.mark.parametrize("missing", [None, float("nan")])
def test_a_missing_label_is_no_class(missing):
    x = blobs(3)[0]
    with pytest.raises(nin.InputError, match="Label 1 is missing"):
        open_source((x, ["cat", missing, "dog"]))
    assert open_source((x, ["None", "nan", "na"])).classes == ("None", "na", "nan")


def test_kernels_compile_where_nothing_can_be_cached():
    namespace = {}
    exec("def double(x): return 2 * x", namespace)  # with no file, Numba finds no place for it
    assert kernel(namespace["double"])(21) == 42


def test_a_forked_pool_answers(run, photos):
    script = """if True:
        import multiprocessing, sys, torch, nin
        torch.set_num_threads(2)
        model = nin.load(sys.argv[1], "cpu")
        def labels(folder):
            return [p.label for p in model.predict(folder)]
        expected = labels(sys.argv[2])
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map_async(labels, [sys.argv[2]] * 2).get(30) == [expected] * 2)
    """
    assert subprocess.run([sys.executable, "-c", script, run, photos], capture_output=True).stdout == b"True\n"


def test_a_run_in_a_folder_whose_name_is_not_utf_8(run, photos, tmp_path):
    moved = shutil.copytree(run, tmp_path / os.fsdecode(b"caf\xe9"))
    assert nin.load(moved).evaluate(photos).count == 30
    assert "finished already" in cli("train", photos, "--out", moved, "--resume").err


def test_a_partly_zeroed_onnx_file_is_refused(run, work):
    nin.load(run).export("m.onnx")
    content = bytearray((work / "m.onnx").read_bytes())
    content[len(content) // 2 : len(content) // 2 + 64] = bytes(64)
    (work / "zeroed.onnx").write_bytes(content)
    with pytest.raises(nin.InputError, match="does not match its checksum"):
        nin.load(work / "zeroed.onnx")


def test_emnist_is_upright(tmp_path):
    upright = np.random.default_rng(0).integers(256, size=(4, 28, 28), dtype=np.uint8)
    images = struct.pack(">4I", 0x803, 4, 28, 28) + upright.transpose(0, 2, 1).tobytes()
    (tmp_path / "emnist-letters-train-images-idx3-ubyte").write_bytes(images)
    (tmp_path / "emnist-letters-train-labels-idx1-ubyte").write_bytes(struct.pack(">2I4B", 0x801, 4, 1, 2, 1, 2))
    assert (dataset.load(open_source(tmp_path), (28, 28)).splits["train"].pixels(slice(None))[..., 0] == upright).all()
