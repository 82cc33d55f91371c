"""An interrupted inference job continues from its completed chunks, for both tasks."""

import logging
import shutil
from pathlib import Path

import pytest

import cucssod
from cucssod.files import MANIFEST
from cucssod.tasks import inference
from tests.helpers import CPU

STORED = Path(__file__).parent.parent / "stored" / "v1"


@pytest.fixture(autouse=True)
def single_image_chunks(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(inference, "PIXELS_PER_CHUNK", 1)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED / "images", "images")


def run_command(command, run, **options):
    return command(STORED / run, "images", out="output/result", **CPU, **options)


def interrupt_third_image(command, run):
    def raise_interrupt(fraction):
        if fraction > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_command(command, run, advance=raise_interrupt)


def read_output_files():
    """Return the content of every output file but the manifests, which hold modification times."""
    return {path: path.read_bytes() for path in Path("output").rglob("*") if path.is_file() and path.name != MANIFEST}


@pytest.mark.parametrize("command", [cucssod.predict, cucssod.pseudolabel, cucssod.uncertainty])
@pytest.mark.parametrize("run", ["run", "masks/run"])
def test_resumed_job_skips_completed_chunks_and_writes_the_same_files(command, run, caplog):
    expected_result, expected_files = run_command(command, run), read_output_files()
    shutil.rmtree("output")
    interrupt_third_image(command, run)
    progress = []
    assert run_command(command, run, advance=progress.append) == expected_result
    assert progress == [0.75, 1] and "2 images were already done" in caplog.text
    assert read_output_files() == expected_files and not list(Path("output").rglob("*.progress"))


def test_chunked_masks_equal_unchunked_masks(monkeypatch):
    chunked_result, chunked_files = run_command(cucssod.predict, "masks/run"), read_output_files()
    monkeypatch.setattr(inference, "PIXELS_PER_CHUNK", 10**8)
    assert run_command(cucssod.predict, "masks/run", overwrite=True) == chunked_result
    assert read_output_files() == chunked_files


@pytest.mark.parametrize("options", [{"draw": False}, {"classes": ["star"]}])
def test_mask_chunks_of_other_options_are_not_reused(options, caplog):
    interrupt_third_image(cucssod.predict, "masks/run")
    assert run_command(cucssod.predict, "masks/run", **options).images == 4
    assert "already done" not in caplog.text


def test_damaged_chunk_is_recomputed(caplog):
    interrupt_third_image(cucssod.predict, "masks/run")
    chunk = min(Path("output").glob(".*.progress/*.npz"))
    chunk.write_bytes(chunk.read_bytes()[:500])
    result = run_command(cucssod.predict, "masks/run")
    assert len(list(result.out.glob("masks/*.png"))) == 4 and "1 images were already done" in caplog.text


def test_unreadable_image_in_a_later_chunk_is_skipped():
    Path("images/0003.jpg").write_bytes(Path("images/0003.jpg").read_bytes()[:900])
    result = run_command(cucssod.predict, "masks/run")
    assert result.skipped == ["0003.jpg"]
    assert sorted(path.stem for path in result.out.glob("masks/*.png")) == ["0001", "0002", "0004"]
