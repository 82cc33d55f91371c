import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from cucssod.commands.demo import RECIPES, Recipe
from tests.helpers import LOW_THRESHOLD_SETTINGS, TINY_OPTIONS, as_options, create_random_coco, read_json, write_json


@pytest.mark.parametrize("style", [["--json"], []])
def test_five_commands_run_in_sequence(cli, shapes, tmp_path, monkeypatch, style):
    monkeypatch.chdir(tmp_path)
    labeled, pool = "splits/labeled.2@25.json", "splits/labeled.2@25-unlabeled.json"
    training = ["--labeled", labeled, "--unlabeled", pool, "--val", shapes.val, "--steps", 4, *TINY_OPTIONS]
    for arguments, keys, words in [
        (["split", shapes.labeled, "--out", "splits", "--percent", 25, "--fold", 2], "splits", "labeled.2@25.json"),
        (
            ["train", *training, *as_options(LOW_THRESHOLD_SETTINGS), "--out", "run"],
            "steps resumed_from_step seconds seconds_per_step pseudo_labels_used map",
            "validation mAP",
        ),
        (["pseudolabel", "run", pool, "--out", "labels.json", "--all"], "images boxes accepted", "on 30 images"),
        (["uncertainty", "run", pool, "--out", "review"], "images boxes ranking plot", "review.html"),
        (["eval", "run/model.safetensors", shapes.val], "map map_50 stats per_class", "triangle"),
        (["eval", "labels.json", shapes.labeled], "map map_50 stats per_class", "on 30 images"),
        (["config", "--preset", "gpu"], "method optimizer cuc", "[emad]"),
    ]:
        result = cli(*arguments, *style)
        assert result.exit_code == 0, result.stderr
        assert set(keys.split()) <= json.loads(result.stdout).keys() if style else words in result.stdout


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--labeled", "missing.json"], "missing.json: no such file"),
        (["--labeled", "broken.json"], "broken.json is not valid JSON"),
        (["--labeled", "."], "has no train split"),
        (["--unlabeled", "nowhere"], "nowhere: no such file or directory"),
        (["--val", "other.json"], "images were not found"),
        (["--set", "optimizer.rat=1"], "Did you mean optimizer.rate?"),
        (["--set", "cuc.pases=3"], "Did you mean cuc.passes?"),
        (["--set", "nonsense.key=1"], "nonsense.key is not a setting"),
        (["--set", "optimizer.rate=fast"], "optimizer.rate cannot be 'fast'"),
        (["--set", "optimizer.rate"], "KEY=VALUE"),
        (["--set", "cuc.dropout=0"], "cuc.dropout cannot be 0"),
        (["--set", "cuc.passes=1"], "cuc.passes cannot be 1"),
        (["--set", "views.scale=[2,1]"], "smaller factor first"),
        (["--set", "model.backbone.name=resnet19"], "timm has no model"),
        (["--set", "model.backbone.pretrained=true"], "--weights"),
        (["--config", "broken.json"], "not valid TOML"),
        (["--preset", "tpu"], "no preset 'tpu'"),
        (["--method", "magic"], "--method magic is unknown"),
        (["--method", "nowhere:Thing"], "cannot be imported"),
        (["--method", "json:JSONDecoder"], "no method class"),
        (["--method", "soft-teacher"], "needs unlabelled images"),
        (["--steps", 5, "--minutes", 1], "either --steps or --minutes"),
        (["--steps", 0], "above 0"),
        (["--minutes", "nan"], "budget.minutes"),
        (["--size", 3], "views.size"),
        (["--device", "cuda:99"], "no such device"),
        (["--weights", "missing.pth"], "no such file"),
        (["--weights", "broken.json"], "cannot be built from broken.json"),
        (["--out", "broken.json/run"], "is a file"),
    ],
)
def test_bad_input_to_train_gets_exit_2_and_writes_nothing(cli, shapes, tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.json").write_text('{"images": [')
    write_json(tmp_path / "other.json", create_random_coco(0))
    result = cli("train", "--labeled", shapes.labeled, "--out", "run", *TINY_OPTIONS, *options)
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["broken.json", "other.json"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("split data.json --out out --percent 0", "above 0"),
        ("split data.json --out out --percent 1 --protocol stac", "is no image"),
        ("split data.json --out out --fold -1", "--fold -1"),
        ("split data.json --out data.json", "is a file"),
        ("pseudolabel nothing . --out labels.json", "no such model"),
        ("uncertainty . data.json --out out", "no such model"),
        ("eval missing.json data.json", "no such file"),
        ("demo --out data.json", "is a file"),
    ],
)
def test_bad_input_to_the_other_commands_gets_exit_2(cli, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    write_json(tmp_path / "data.json", create_random_coco(0))
    result = cli(*arguments.split())
    assert result.exit_code == 2 and cause in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["data.json"]


def test_class_names_stay_text_in_the_terminal(cli, tmp_path):
    truth = create_random_coco(0)
    for category, name in zip(truth["categories"], ["[/red]", ":cat:", "\x1b[2J安全帽"], strict=True):
        category["name"] = name
    shown = cli("eval", write_json(tmp_path / "none.json", []), write_json(tmp_path / "truth.json", truth)).stdout
    assert all(name in shown for name in ("[/red]", ":cat:", "\\x1b[2J安全帽")) and "\x1b" not in shown


@pytest.mark.parametrize("arguments", ["--help", "split data.json --out out", "eval none.json data.json"])
@pytest.mark.slow
def test_commands_without_a_model_do_not_import_torch(arguments, tmp_path):
    write_json(tmp_path / "data.json", create_random_coco(0))
    write_json(tmp_path / "none.json", [])
    command = [sys.executable, "-X", "importtime", "-m", "cucssod", *arguments.split()]
    imports = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr.split()
    assert "typer" in imports and "torch" not in imports


@pytest.mark.slow
def test_demo_learns_and_does_not_overwrite_a_nonempty_directory(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(RECIPES, "detection", Recipe(labeled_percent=5, steps=4, baseline_steps=100))
    (tmp_path / "detections.png").write_text("mine")
    result = json.loads(cli("demo", "--out", tmp_path, "--json").stdout)
    assert Image.open(result["picture"]).width > 1000
    runs = [Path(result["out"], name) for name in ("supervised", "soft-teacher-cuc")]
    assert [read_json(run / "summary.json")["steps"] for run in runs] == [100, 4]
    assert result["supervised_map"] > 0.01 > result["map"]
    assert (tmp_path / "detections.png").read_text() == "mine"
