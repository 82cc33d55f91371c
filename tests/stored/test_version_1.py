"""v1/ was written by release 0.1.0 from drawn images. It must open in every release, so never write it anew.

run/ and masks/run/ predate some settings. rounds/ and timed/ have the default recipe with a smaller network, and were
stopped by SIGTERM inside their round. synthesis/ was stopped in its game. configs/ is the output of `cucssod config`.
"""

import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import cucssod
from cucssod.data.read import read_labeled
from cucssod.methods import BUILT_IN
from cucssod.runs import config
from cucssod.runs.stored_config import ADDED_SETTINGS, list_missing_keys
from cucssod.settings import flatten_table
from tests.helpers import CPU, read_json

LABELED, POOL = "splits/data.1@50.json", "splits/data.1@50-unlabeled.json"
STORED = Path(__file__).parent / "v1"
RUNS = ["run", "rounds/run", "synthesis/run", "masks/run"]
CONFIGS = sorted(path.relative_to(STORED).as_posix() for path in STORED.rglob("*.toml"))


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "v1"))


def get_training_data(run):
    return ("masks/splits/data.1@50.json", "images") if run == "masks/run" else (LABELED, POOL)


@pytest.mark.parametrize(("directory", "box_count"), [(".", 6), ("rounds", 1), ("synthesis", 11)])
def test_detector_reproduces_its_stored_pseudo_labels(directory, box_count):
    cucssod.pseudolabel(f"{directory}/run", POOL, out="again.json", keep_all=True, **CPU)
    actual, expected = (
        [[box["category_id"], *box["bbox"], 100 * box["score"]] for box in read_json(path)["annotations"]]
        for path in ("again.json", f"{directory}/pseudo-labels.json")
    )
    assert len(read_labeled(Path(directory, "pseudo-labels.json")).boxes) == box_count
    np.testing.assert_allclose(actual, expected, atol=0.05)


def test_segmenter_reproduces_its_stored_masks():
    again = cucssod.pseudolabel("masks/run", "images", out="again", keep_all=True, **CPU).out
    actual, expected = (
        np.stack([Image.open(path) for path in sorted(Path(directory, "masks").iterdir())])
        for directory in (again, "masks/pseudo-labels")
    )
    assert (actual == expected).mean() > 0.995 and (np.bincount(expected.ravel()) > 100).sum() > 1


@pytest.mark.parametrize("run", RUNS)
def test_run_opens_in_every_inference_command(run):
    results = [
        cucssod.evaluate(run, "masks/data" if run == "masks/run" else "data.json", **CPU),
        cucssod.predict(run, "images", out="predicted", **CPU),
        cucssod.pseudolabel(run, "images", out="labeled", **CPU),
        cucssod.uncertainty(run, "images", out="review", **CPU),
    ]
    assert [result.images for result in results] == [4] * 4
    model = cucssod.load(run, **CPU)
    assert model.classes[-4:] == ["disc", "triangle", "diamond", "star"]
    if run == "masks/run":
        assert model("images/0001.jpg").mask.shape == (96, 96)
    else:
        assert len(model("images/0001.jpg", min_score=0)) > 0


@pytest.mark.parametrize("run", ["synthesis/run", "masks/run"])
@pytest.mark.slow
def test_run_exports_to_onnx(run):
    onnx = pytest.importorskip("onnx")
    result = cucssod.export(run, out="model.onnx")
    assert [output.name for output in onnx.load(result.out).graph.output] == result.outputs


@pytest.mark.parametrize("run", ["run", "rounds/run"])
def test_export_loads_the_run(run, monkeypatch):
    pytest.importorskip("onnx")
    # Tracing a detector is slow, and the test above covers it.
    monkeypatch.setattr(
        "cucssod.inference.onnx_file.encode_onnx", lambda _, metadata, *args, **kwargs: metadata.method.encode()
    )
    assert cucssod.export(run, out="model.onnx").out.read_bytes() == b"soft-teacher-cuc"


@pytest.mark.parametrize(
    ("run", "stopped_step", "last_step"),
    [("run", 7, 10), ("rounds/run", 995, 1000), ("synthesis/run", 144, 150), ("masks/run", 57, 60)],
)
@pytest.mark.slow
def test_run_resumes_to_its_end(run, stopped_step, last_step):
    result = cucssod.train(*get_training_data(run), out=run, resume=True, **CPU)
    assert (result.resumed_from_step, result.steps) == (stopped_step, last_step)
    assert result.pseudo_labels_used > 0 and Path(run, "summary.json").is_file()


@pytest.mark.slow
def test_timed_run_resumes_with_its_own_config():
    result = cucssod.train(LABELED, POOL, out="timed/run", config="timed/run/config.toml", resume=True, **CPU)
    assert result.resumed_from_step == 995 <= result.steps
    assert result.pseudo_labels_used > 0 and Path("timed/run/summary.json").is_file()


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.slow
def test_run_initializes_a_new_run_with_its_config(run):
    options = {"init": run, "config": f"{run}/config.toml", "settings": {"optimizer.rate": 1e-12}, "steps": 1}
    result = cucssod.train(get_training_data(run)[0], out="second", **options, **CPU)
    actual, expected = (load_file(Path(directory, "model.safetensors")) for directory in (result.run, run))
    names = [name for name in actual if name.endswith((".weight", ".bias"))]  # batch norm statistics change
    assert len(names) > 20
    torch.testing.assert_close([actual[name] for name in names], [expected[name] for name in names])


@pytest.mark.parametrize("path", CONFIGS)
def test_stored_config_does_not_depend_on_the_preset(path, monkeypatch):
    table = tomllib.loads(Path(path).read_text(encoding="utf-8"))
    settings_class = BUILT_IN[table.get("task", "detection")][table["method"]].Settings
    missing_keys = set(list_missing_keys(settings_class, table))
    assert missing_keys <= ADDED_SETTINGS.keys(), "Add each new setting to ADDED_SETTINGS."

    preset = {"optimizer": {"momentum": 0.5}, "model": {"backbone": {"options": {"drop_path_rate": 0.5}}}}
    monkeypatch.setattr(config, "read_preset", lambda name, task: preset)
    actual = dict(flatten_table(cucssod.config(config=path).model_dump(mode="json")))
    assert actual == dict(flatten_table(table)) | {key: ADDED_SETTINGS[key] for key in missing_keys}


def test_old_config_leaves_later_features_off():
    settings = cucssod.config(config="run/config.toml")
    assert (settings.rounds.count, settings.views.paste, settings.model.roi.mirror_weights) == (0, 0, False)


def test_shortened_config_takes_its_missing_settings_from_the_preset():
    Path("short.toml").write_text(Path("run/config.toml").read_text(encoding="utf-8").partition("[views]")[0])
    settings, preset = cucssod.config(config="short.toml"), cucssod.config(preset="cpu")
    assert (settings.views, settings.model, settings.rounds) == (preset.views, preset.model, preset.rounds)
    assert settings.budget.steps == 10


def test_stored_config_takes_the_tables_of_another_method_from_the_preset():
    settings = cucssod.config(config="configs/detection/supervised.toml", method="soft-teacher-cuc")
    assert settings.pseudo == cucssod.config(preset="cpu").pseudo != cucssod.config(preset="paper").pseudo
