"""Runs that are stopped, killed, shared and resumed."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from helpers import SMALL, blobs, cli, write_blobs
from safetensors.torch import load_file

import nin
from nin.training import run as runs
from nin.training.step import Step

posix = pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals")
X, Y, _ = blobs(60)


def weights(run):
    return load_file(run / "model.safetensors")


def assert_identical(a, b):
    torch.testing.assert_close(weights(a), weights(b), rtol=0, atol=0)
    first, second = (
        [json.loads(line) | {"seconds": 0} for line in (r / "metrics.jsonl").read_text().splitlines()] for r in (a, b)
    )
    assert first == second


def train(out, **options):
    """On the CPU, whose results repeat to the bit. `test_gpu.py` resumes on a GPU."""
    usual = {"arch": SMALL, "epochs": 3, "batch_size": 8, "device": "cpu"}
    return nin.train(options.pop("x", X), Y, out=out, **usual | options)


def at_step(monkeypatch, number, action):
    real = Step.__call__

    def step(self, *arguments):
        if self.optimizer.state["steps"] == number:
            action()
        real(self, *arguments)

    monkeypatch.setattr(Step, "__call__", step)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("unbroken"))
    return folder


def test_a_signal_in_the_last_step_still_stops_the_program(tmp_path, monkeypatch, unbroken):
    at_step(monkeypatch, 20, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        train(tmp_path)
    train(tmp_path, resume=True)
    assert_identical(tmp_path, unbroken)


@pytest.mark.parametrize(("number", "stop"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_and_the_run_goes_on_exactly(tmp_path, monkeypatch, capsys, unbroken, number, stop):
    at_step(monkeypatch, 9, lambda: signal.raise_signal(number))
    with pytest.raises(stop):
        train(tmp_path)
    assert "--resume" in capsys.readouterr().err
    with pytest.raises(nin.InputError, match="has not finished"):
        nin.load(tmp_path)
    with pytest.raises(nin.InputError, match="epochs was 3 and is now 4"):
        train(tmp_path, resume=True, epochs=4)
    with pytest.raises(nin.InputError, match="data has changed"):
        train(tmp_path, resume=True, x=255 - X)
    nin.train(X, Y, out=tmp_path, resume=True)  # what is left out comes from the run
    assert "step 10 of 21" in capsys.readouterr().err
    assert_identical(tmp_path, unbroken)


@pytest.mark.parametrize(("began", "then"), [(False, True), (True, False), (True, True)])
def test_a_resumed_run_keeps_its_precision_where_it_can(tmp_path, monkeypatch, capsys, began, then):
    at_step(monkeypatch, 9, lambda: signal.raise_signal(signal.SIGINT))
    monkeypatch.setattr("nin.training.path.has_bf16", lambda _: began)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path)
    capsys.readouterr()
    monkeypatch.setattr("nin.training.path.has_bf16", lambda _: then)
    train(tmp_path, resume=True)
    said = capsys.readouterr().err
    assert (", bfloat16" in said) == (began and then) == runs.Run(tmp_path).restore().bf16
    assert ("began in bfloat16" in said) == (began and not then)


def test_a_damaged_or_foreign_checkpoint_is_refused(tmp_path, monkeypatch, unbroken):
    at_step(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, seed=1)
    path = tmp_path / runs.CHECKPOINT
    sound = path.read_bytes()
    path.write_bytes(sound[:-4000] + bytes(2000) + sound[-2000:])
    with pytest.raises(nin.InputError, match=r"damaged.*checksum"):
        train(tmp_path, resume=True)
    path.write_bytes((unbroken / runs.CHECKPOINT).read_bytes())
    with pytest.raises(nin.InputError, match="a run with other data or settings"):
        train(tmp_path, resume=True)


def test_a_run_resumes_across_its_change_of_size(tmp_path, monkeypatch):
    train(tmp_path / "whole", recipe="sprint")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        at_step(patch, 14, lambda: signal.raise_signal(signal.SIGINT))
        train(tmp_path / "broken", recipe="sprint")
    train(tmp_path / "broken", resume=True)
    assert_identical(tmp_path / "whole", tmp_path / "broken")


def test_a_finished_run_is_never_overwritten(unbroken, capsys):
    before = {path: path.read_bytes() for path in unbroken.glob("[!.]*")}
    with pytest.raises(nin.InputError, match="holds a run already"):
        train(unbroken)
    assert train(unbroken, resume=True).classes == ("0", "1", "2") and "finished already" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in unbroken.glob("[!.]*")}


def test_a_full_disk_and_no_memory_keep_the_last_checkpoint(tmp_path, monkeypatch, unbroken):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setenv("NIN_CHECKPOINT_SECONDS", "0")
    with monkeypatch.context() as patch, pytest.raises(nin.TrainingError, match=r"disk is full.*--resume"):
        at_step(patch, 5, lambda: patch.setattr(os, "fsync", full))
        train(tmp_path, resume=True)
    assert runs.Run(tmp_path).restore().step == 5 and not list(tmp_path.glob("*partial*"))
    with monkeypatch.context() as patch, pytest.raises(nin.TrainingError, match=r"Out of memory.*--batch-size"):
        at_step(patch, 12, lambda: torch.empty(1 << 60, dtype=torch.uint8))
        train(tmp_path, resume=True)
    train(tmp_path, resume=True)
    assert_identical(tmp_path, unbroken)


def test_one_writer_at_a_time(tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(nin.InputError, match="Another process"):
        train(tmp_path, resume=True)


@pytest.fixture
def job(tmp_path, small_toml):
    data, recipe = write_blobs(tmp_path / "data", 50), tmp_path / "sgd.toml"
    recipe.write_text('optimizer = "sgd"\nlr = 0.02\nval = 0.2\nepochs = 8\nbatch_size = 7\nprecision = "float32"\n')
    return ["train", data, "--arch", small_toml, "--recipe", recipe, "--device", "cpu"]


def start(*arguments):
    environment = os.environ | {"NIN_CHECKPOINT_SECONDS": "0"}
    return subprocess.Popen(
        [sys.executable, "-m", *map(str, arguments)], env=environment, stderr=subprocess.PIPE, text=True
    )


def wait_for_a_save(process, run):
    path = run / runs.CHECKPOINT
    before = path.exists() and path.stat().st_mtime_ns
    while process.poll() is None and (path.exists() and path.stat().st_mtime_ns) == before:
        time.sleep(0.002)


@posix
def test_killed_runs_end_bit_identical(tmp_path, job):
    assert cli(*job, "--out", tmp_path / "whole").code == 0
    rng = random.Random(0)
    for _ in range(3):
        with start("nin", *job, "--out", tmp_path / "broken", "--resume") as process:
            wait_for_a_save(process, tmp_path / "broken")
            time.sleep(rng.uniform(0, 0.03))  # every step saves, so many kills land in a save
            process.kill()
        assert process.returncode == -signal.SIGKILL
    assert cli(*job, "--out", tmp_path / "broken", "--resume").code == 0
    assert_identical(tmp_path / "whole", tmp_path / "broken")


@posix
def test_two_ranks_match_one_process_and_hand_over_to_it(tmp_path, job):
    assert cli(*job, "--out", tmp_path / "one").code == 0
    torchrun = [
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        2,
        "-m",
        "nin",
        *job,
    ]
    with start(*torchrun, "--out", tmp_path / "two") as process:
        assert process.communicate()[1].count("Epoch 8/8") == 1 and process.returncode == 0
    with start(*torchrun, "--out", tmp_path / "mixed") as process:
        wait_for_a_save(process, tmp_path / "mixed")
        process.terminate()
        process.communicate()
    assert "Resuming" in cli(*job, "--out", tmp_path / "mixed", "--resume").err
    last = [
        json.loads((tmp_path / name / "metrics.jsonl").read_text().splitlines()[-1]) for name in ("one", "two", "mixed")
    ]
    for name, row in zip(("two", "mixed"), last[1:], strict=True):
        torch.testing.assert_close(weights(tmp_path / name), weights(tmp_path / "one"), atol=1e-4, rtol=0)
        assert row | {"seconds": 0} == pytest.approx(last[0] | {"seconds": 0}, abs=1e-4)


def test_a_run_keeps_its_own_split_when_the_cache_is_gone(tmp_path, monkeypatch):
    monkeypatch.setenv("NIN_CACHE", str(tmp_path / "cache"))
    nin.inspect(write_blobs(tmp_path / "data", 24), val=0.25)
    data, options = (
        write_blobs(tmp_path / "data", 36, seed=1),
        {"arch": SMALL, "epochs": 2, "val": 0.25, "batch_size": 8},
    )
    nin.train(data, out=tmp_path / "whole", **options)
    at_step(monkeypatch, 3, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        nin.train(data, out=tmp_path / "broken", **options)
    shutil.rmtree(tmp_path / "cache")
    nin.train(data, out=tmp_path / "broken", resume=True)
    assert_identical(tmp_path / "broken", tmp_path / "whole")


def test_a_run_of_the_first_release_resumes_on_its_old_split(tmp_path):
    """Its table has a patient column and its folder has copies, which today's split would keep together."""
    stored = Path(__file__).parent / "stored"
    run = shutil.copytree(stored / "stopped-table-run", tmp_path / "run")
    assert nin.inspect(stored / "patients.zip").groups == {"train": 6}
    model = nin.train(stored / "patients.zip", out=run, resume=True)
    assert len(model.history) == 3 and model.evaluate(stored / "patients.zip").count == 9
