"""Inputs are never replaced, jobs do not share outputs, and unusual paths do not stop a job."""

import errno
import os
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

import cucssod
from cucssod.data.copies import build_output_names
from cucssod.files import read_bytes, remove_output, replace_directory_atomically, write_bytes
from cucssod.job import job_scope
from cucssod.outputs import declare_outputs, lock_directory
from tests.helpers import CPU, ROOT, read_json

LONG_NAME = "\u00e9" * 125 + ".json"  # 255 bytes
COMMANDS = {
    "predict": partial(cucssod.predict, "run", min_score=0, **CPU),
    "pseudolabel": partial(cucssod.pseudolabel, "run", **CPU),
    "cvat": partial(cucssod.pseudolabel, "run", format="cvat", **CPU),
    "label-studio": partial(cucssod.pseudolabel, "run", format="label-studio", **CPU),
    "yolo": partial(cucssod.pseudolabel, "run", format="yolo", **CPU),
    "uncertainty": partial(cucssod.uncertainty, "run", select=4, **CPU),
    "mask predict": partial(cucssod.predict, "masks/run", **CPU),
    "mask uncertainty": partial(cucssod.uncertainty, "masks/run", select=4, **CPU),
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "stored" / "v1", tmp_path / "v1"))
    shutil.copytree("images", "export/images")
    shutil.copy("data.json", "export/labels.json")


def read_tree():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def fail_on_progress(progress):
    pytest.fail("The job started its work.")


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    ("data", "options", "out"),
    [
        ("images", {"val": "export"}, "export/labels.json"),
        ("export", {}, "export/labels.json"),
        ("data.json", {}, "images/0002.jpg"),
        ("data.json", {}, "symbolic.json"),
        ("symbolic.json", {}, "data.json"),
        ("data.json", {}, "hard.json"),
        ("images.zip/day", {}, "images.zip"),
        ("images", {}, "run/model.safetensors"),
        ("images", {}, "run/state.pt"),
    ],
)
def test_input_is_rejected_as_output_before_the_work(data, options, out, overwrite):
    Path("symbolic.json").symlink_to("data.json")
    Path("hard.json").hardlink_to("data.json")
    with zipfile.ZipFile("images.zip", "w") as archive:
        archive.write("images/0001.jpg", "day/0001.jpg")
    expected = read_tree()
    with pytest.raises(cucssod.InputError, match="is an input"):
        COMMANDS["pseudolabel"](data, out=out, overwrite=overwrite, advance=fail_on_progress, **options)
    assert read_tree() == expected


@pytest.mark.parametrize("exclude", ["review/selected.json", "review/selected"])
def test_excluded_selection_is_not_deleted(exclude):
    cucssod.uncertainty("run", "images", out="review", select=1, **CPU)
    expected = read_tree()
    with pytest.raises(cucssod.InputError, match="is an input"):
        cucssod.uncertainty("run", "images", out="review", exclude=exclude, overwrite=True, **CPU)
    assert read_tree() == expected


@pytest.mark.slow
def test_resume_does_not_replace_the_model_given_as_init():
    Path("run/state.pt").unlink()
    expected = read_tree()
    with pytest.raises(cucssod.InputError, match=r"model\.safetensors is an input"):
        cucssod.train(
            "splits/data.1@50.json", "splits/data.1@50-unlabeled.json", out="run", init="run", resume=True, **CPU
        )
    assert read_tree() == expected


def test_files_read_by_worker_threads_are_protected_until_the_job_ends():
    with replace_directory_atomically(Path("out")) as scratch:
        (scratch / "a.txt").write_bytes(b"first")
    path = Path("out/a.txt")
    with job_scope(), ThreadPoolExecutor(1) as pool:
        pool.submit(read_bytes, path).result()
        for action in (lambda: write_bytes(path, b""), lambda: remove_output(path), lambda: remove_output(path.parent)):
            with pytest.raises(cucssod.InputError, match="is an input"):
                action()
        with pytest.raises(cucssod.InputError, match="is an input"), replace_directory_atomically(path.parent):
            pass
        assert path.read_bytes() == b"first"
    with job_scope():
        write_bytes(path, b"second")
    assert path.read_bytes() == b"second"


@pytest.mark.parametrize("command", COMMANDS)
def test_earlier_output_among_the_images_is_replaced(command):
    options = {"val": "export"} if command in ("pseudolabel", "cvat", "label-studio") else {}
    first = COMMANDS[command]("export", out="export/out.json", **options)
    expected_paths = set(read_tree())
    assert COMMANDS[command]("export", out="export/out.json", overwrite=True, **options) == first
    assert first.images == 4 and set(read_tree()) == expected_paths


def test_split_inside_its_dataset_is_repeated_and_replaced():
    split = partial(cucssod.split, "export", out="export", percents=[50])
    assert split() == split()
    (result,) = split(protocol="stac", overwrite=True).splits
    assert read_json(result.labeled)["cucssod"]["protocol"] == "stac"


@pytest.mark.parametrize("command", COMMANDS)
def test_second_job_is_rejected_and_no_lock_file_remains(command):
    errors = []

    def start_second_job(progress):
        with pytest.raises(cucssod.InputError, match="in use") as error:
            COMMANDS[command]("images", out="new/out", overwrite=True, advance=fail_on_progress)
        errors.append(error)

    assert COMMANDS[command]("images", out="new/out", advance=start_second_job).images == 4
    assert errors and {path.name for path in Path("new").rglob(".*")} <= {".cucssod-files"}


@pytest.mark.parametrize(
    "start_job",
    [
        lambda: cucssod.split("data.json", out="out", percents=[50]),
        lambda: cucssod.evaluate("pseudo-labels.json", "data.json", out="out"),
        lambda: cucssod.train("data.json", out="out", **CPU),
    ],
)
def test_job_is_rejected_inside_a_directory_that_another_job_replaces(start_job):
    with job_scope():
        declare_outputs(directories=[Path("out")]).acquire_locks()
        with pytest.raises(cucssod.InputError, match="in use"):
            start_job()
    assert not Path("out").exists()


def test_directory_is_not_replaced_while_another_job_writes_into_it():
    with job_scope():
        lock_directory(Path("out/run"))
        with pytest.raises(cucssod.InputError, match="in use"):
            COMMANDS["yolo"]("images", out="out", overwrite=True)


@pytest.mark.slow
def test_lock_and_scratch_directory_of_a_dead_process_are_removed():
    code = """
import os, pathlib
from cucssod import files, job, outputs
with job.job_scope(), files.replace_directory_atomically(path := pathlib.Path("new/out")):
    outputs.declare_outputs(directories=[path]).acquire_locks()
    os._exit(9)
"""
    assert subprocess.run([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": str(ROOT)}).returncode == 9
    assert os.listdir("new")
    COMMANDS["yolo"]("images", out="new/out")
    assert os.listdir("new") == ["out"]


@pytest.mark.parametrize("error_number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_job_runs_on_a_file_system_without_locks(error_number, monkeypatch):
    def raise_error(descriptor, operation):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", raise_error)
    COMMANDS["pseudolabel"]("images", out="new/labels.json")
    assert os.listdir("new") == ["labels.json"]


@pytest.mark.parametrize("command", COMMANDS)
def test_names_of_255_bytes_are_accepted(command):
    for path, suffix in zip(sorted(Path("images").iterdir()), [".jpg", ".JPG", ".png", ".bmp"], strict=True):
        path.rename(path.with_name("x" + "\u00e9" * 125 + suffix))
    assert COMMANDS[command]("images", out=LONG_NAME).images == 4
    assert Path(LONG_NAME).exists()


def test_shortened_names_are_distinct_and_other_names_are_unchanged():
    stem = "a" * 251
    names = build_output_names(
        [f"/d/{stem}.jpg", f"/d/{stem}.png", f"/d/{stem}bbbb", f"/d/{stem}cccc", "/d/b.png"], ".txt"
    )
    assert len(set(names)) == 5 and max(len(str(name)) for name in names) == 255
    assert (str(names[0]), str(names[-1])) == (f"{stem}.txt", "b.txt")


def test_split_accepts_a_long_dataset_name():
    (result,) = cucssod.split(shutil.copy("data.json", LONG_NAME), out="out", percents=[50]).splits
    assert [len(read_json(path)["images"]) for path in (result.labeled, result.unlabeled)] == [2, 2]


@pytest.mark.parametrize("command", ["pseudolabel", "predict", "yolo"])
def test_name_above_the_limit_is_rejected(command):
    with pytest.raises(cucssod.InputError, match="too long"):
        COMMANDS[command]("images", out=f"new/x{LONG_NAME}", advance=fail_on_progress)


@pytest.mark.parametrize("command", ["pseudolabel", "predict", "yolo", "mask uncertainty"])
def test_dangling_link_is_accepted_as_output(command):
    Path("out").symlink_to("missing/target")
    assert COMMANDS[command]("images", out="out").images == 4
    assert Path("out").exists()


@pytest.mark.parametrize("target", ["missing/deep/old.json", "masks/data/classes.txt"])
def test_labels_that_replace_a_link_find_their_images(target):
    Path("out.json").symlink_to(target)
    COMMANDS["pseudolabel"]("images", out="out.json", overwrite=True)
    assert not Path("out.json").is_symlink() and read_json("out.json")["cucssod"]["image_folders"] == ["images"]


def test_dangling_link_in_an_output_directory_is_kept():
    Path("out").mkdir()
    Path("out/link.jpg").symlink_to("missing.jpg")
    for overwrite in (False, True):
        assert COMMANDS["yolo"]("images", out="out", overwrite=overwrite).images == 4
        assert os.readlink("out/link.jpg") == "missing.jpg"
