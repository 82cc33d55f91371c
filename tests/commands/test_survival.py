"""Recovery from killed processes, full disks and corrupted files."""

import json
import logging
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import cucssod
from cucssod.engine import device as device_module
from cucssod.engine.run_directory import RunDirectory
from cucssod.inference.model_file import load_detector
from cucssod.methods import SoftTeacherCUC
from cucssod.tasks import inference
from tests.helpers import (
    CPU,
    LOW_THRESHOLD_SETTINGS,
    ROOT,
    SMALL_BATCH,
    TINY,
    assert_same_weights,
    load_checkpoint_weights,
    stop_after,
)

KILLS = 20
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it needs fork or resource limits")


def kill_and_resume(root, out):
    """Runs in a process of its own, which has no threads yet and so can fork runs without importing torch anew."""
    import cucssod.commands.train

    def start_training(name):
        if process := os.fork():
            return process
        torch.set_num_threads(1)
        settings = (
            LOW_THRESHOLD_SETTINGS
            | SMALL_BATCH
            | {"log.checkpoint_seconds": 0.05, "log.every": 3, "validation.times": 4}
        )
        data = {"labeled": root / "labeled.json", "unlabeled": root / "pool", "val": root / "val.json"}
        cucssod.train(**data, out=out / name, steps=120, settings=settings, resume=True, **TINY)
        os._exit(0)

    def wait_until(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.0002)

    assert os.waitpid(start_training("unbroken"), 0)[1] == 0
    rng, run, in_saves = random.Random(0), RunDirectory(out / "killed"), 0
    for number in range(KILLS):
        before = run.state.stat().st_mtime_ns if run.state.exists() else 0
        process = start_training("killed")
        if number % 4:  # the others are killed while they start
            wait_until(lambda before=before: run.state.exists() and run.state.stat().st_mtime_ns != before)
        time.sleep(rng.uniform(0, 0.1 if number % 4 else 0.4))
        if number % 2:
            wait_until(lambda: any(run.path.glob(".*.partial")))
        os.kill(process, signal.SIGKILL)
        assert os.waitpid(process, 0)[1] == signal.SIGKILL
        in_saves += any(run.path.glob(f".*.{process}.partial"))
    assert os.waitpid(start_training("killed"), 0)[1] == 0
    print(in_saves)


@linux_only
@pytest.mark.slow
def test_twenty_kills_resume_to_the_weights_of_an_uninterrupted_run(shapes, tmp_path):
    call = f"from {__name__} import *; kill_and_resume(Path({str(shapes.root)!r}), Path({str(tmp_path)!r}))"
    done = subprocess.run([sys.executable, "-c", call], cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-3000:]
    assert int(done.stdout) >= 2

    killed, unbroken = RunDirectory(tmp_path / "killed"), RunDirectory(tmp_path / "unbroken")
    assert_same_weights(load_checkpoint_weights(killed.path), load_checkpoint_weights(unbroken.path))
    assert killed.model.read_bytes() == unbroken.model.read_bytes()
    assert json.loads(killed.summary.read_text())["resumed_from_step"] > 0
    assert sorted(path.name for path in killed.path.iterdir()) == sorted(path.name for path in unbroken.path.iterdir())
    steps = [row["step"] for row in killed.read_metrics() if "rate" in row]
    assert steps == sorted(set(steps))


@contextmanager
def limit_file_size(size):
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@linux_only
@pytest.mark.parametrize(("max_bytes", "file"), [(2_500_000, "state.pt"), (900, "model.safetensors")])
def test_write_that_fails_leaves_the_last_good_state(max_bytes, file, train, tmp_path):
    settings = {"log.every": 1}
    with pytest.raises(cucssod.Interrupted):
        train(watch=stop_after(5), settings=settings)
    with limit_file_size(max_bytes), pytest.raises(cucssod.RunError, match=rf"{file} could not be written.*--resume"):
        train(resume=True, settings=settings)
    assert load_detector(RunDirectory(tmp_path / "run").model)[1].step == 5
    resumed = train(resume=True, settings=settings)
    assert resumed.resumed_from_step == 5
    assert_same_weights(
        load_checkpoint_weights(resumed.run), load_checkpoint_weights(train("unbroken", settings=settings).run)
    )


@linux_only
@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**50), lambda: bytearray(2**50)])
def test_running_out_of_memory_leaves_the_last_good_state(allocate, train, tmp_path):
    class OutOfMemoryMethod(SoftTeacherCUC):
        def compute_losses(self, batch):
            allocate()

    with pytest.raises(cucssod.RunError, match=r"ran out of memory.*--size"):
        train(method=OutOfMemoryMethod)
    assert RunDirectory(tmp_path / "run").load_state()["position"]["step"] > 0


@pytest.mark.parametrize("corrupt_file", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:900])])
def test_image_corrupted_during_training_is_reported_once_and_skipped(corrupt_file, train, shapes, tmp_path, caplog):
    shutil.copytree(shapes.root, root := tmp_path / "data")

    def watch(status):
        if status.step == 1:
            corrupt_file(root / "labeled" / "0007.jpg")
            corrupt_file(root / "pool" / "0009.jpg")

    assert train(labeled=root / "labeled.json", unlabeled=root / "pool", steps=50, watch=watch).steps == 50
    assert [sum(name in message for message in caplog.messages) for name in ("0007.jpg", "0009.jpg")] == [1, 1]


def test_interrupted_labeling_job_resumes(trained, shapes, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(inference, "PIXELS_PER_CHUNK", 5 * 96**2)

    def write_labels(name, advance=None, **options):
        return cucssod.pseudolabel(trained.run, shapes.pool, out=tmp_path / name, advance=advance, **CPU, **options).out

    def raise_interrupt(done):
        if done > 0.5:
            raise KeyboardInterrupt

    for name in ("resumed.json", "other seed.json"):
        with pytest.raises(KeyboardInterrupt):
            write_labels(name, raise_interrupt)
    write_labels("other seed.json", seed=1)
    assert "already done" not in caplog.text
    progress = []
    assert write_labels("resumed.json", progress.append).read_bytes() == write_labels("unbroken.json").read_bytes()
    assert "10 images were already done" in caplog.text and len(progress) == 3
    assert sorted(path.name for path in tmp_path.iterdir()) == ["other seed.json", "resumed.json", "unbroken.json"]


def test_cpu_only_torch_with_an_nvidia_gpu_logs_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(device_module, "choose_device", lambda name: torch.device("cpu"))
    for device, driver, warned in [("auto", None, False), ("cpu", "nvidia-smi", False), ("auto", "nvidia-smi", True)]:
        monkeypatch.setattr(shutil, "which", lambda name, driver=driver: driver)
        with device_module.open_device_context(device):
            assert ("built for the CPU alone" in caplog.text) == warned
