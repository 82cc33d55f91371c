"""Methods of several stages, stopped anywhere and on two processes."""

import json
import shutil
import subprocess

import pytest

import cucssod
from cucssod.engine import trainer
from tests.helpers import (
    CPU,
    TINY,
    TINY_MASKS,
    TORCHRUN,
    as_options,
    assert_same_weights,
    load_checkpoint_weights,
    read_json,
    stop_after,
    stop_in,
)

SETTINGS = {
    "three-stage": {"teacher.burn_in": 0.25, "rounds.restart": True},
    "synthesis": {"self_training.score": 0.15, "synthesis.score": 0.01, "game.batch": 4, "refiner.crop": [16, 16]},
    "unimatch": {"pseudo.confidence": 0.2},
    "unimatch-v2": {"pseudo.confidence": 0.2},
}
SMALL = {"batch.labeled": 2, "batch.unlabeled": 4}


@pytest.fixture
def train(shapes, drawn_masks, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "IMAGES_PER_SHARD", 8)

    def train(method, out, **options):
        labeled, tiny = (shapes.labeled, TINY) if method == "synthesis" else (drawn_masks, TINY_MASKS)
        options = {"steps": 20, "settings": SETTINGS[method] | SMALL} | options
        return cucssod.train(labeled, shapes.pool, method=method, out=tmp_path / out, **options, **tiny)

    return train


@pytest.mark.parametrize(
    ("method", "stages"),
    [
        ("three-stage", ["stage 1", "masks-1", "stage 2", "masks-2", "stage 3"]),
        (
            "synthesis",
            ["burn-in", "labeled-crops", "unlabeled-crops", "generator", "game", "pseudo-boxes", "self-training"],
        ),
        ("unimatch", ["burn-in", "semi-supervised"]),
        ("unimatch-v2", ["burn-in", "semi-supervised"]),
    ],
)
def test_run_that_is_stopped_inside_every_stage_ends_with_the_same_weights(method, stages, train):
    whole = train(method, "whole")
    for stage in stages:
        with pytest.raises(cucssod.Interrupted):
            train(method, "broken", resume=True, watch=stop_in(stage))
    broken = train(method, "broken", resume=True)
    assert 2 < broken.resumed_from_step < broken.steps
    assert broken.pseudo_labels_used == whole.pseudo_labels_used > 0
    assert_same_weights(load_checkpoint_weights(whole.run), load_checkpoint_weights(broken.run))


def test_missing_stored_labels_are_reported(train, tmp_path):
    with pytest.raises(cucssod.Interrupted):
        train("three-stage", "run", watch=stop_after(8))
    shutil.rmtree(tmp_path / "run" / "labels")
    with pytest.raises(cucssod.InputError, match=r"masks-1.000000.npz is missing"):
        train("three-stage", "run", resume=True)


def test_timed_run_labels_only_what_it_has_time_for(train, monkeypatch):
    monkeypatch.setattr("cucssod.methods.base.LABELING_TIME_FRACTION", 1e-9)
    result = train("three-stage", "run", steps=None, minutes=0.01)
    assert [path.relative_to(result.run).as_posix() for path in sorted(result.run.glob("labels/*/*.npz"))] == [
        "labels/masks-1/000000.npz",
        "labels/masks-2/000000.npz",
    ]


def test_synthesis_run_shows_its_instances_and_labels_with_its_prc(train, shapes, tmp_path):
    run = train("synthesis", "run").run
    assert 'alt="Real and generated instances"' in (run / "report.html").read_text(encoding="utf-8")
    alone = shutil.copy(run / "model.safetensors", tmp_path)
    boxes = read_json(cucssod.pseudolabel(alone, shapes.pool, out=tmp_path / "labels.json", **CPU).out)["annotations"]
    assert len({box["prc_score"] for box in boxes}) > 5 and min(box["prc_score"] for box in boxes) >= 0.01
    assert cucssod.train(shapes.labeled, init=run, out=tmp_path / "next", steps=1, **TINY).steps == 1


@pytest.mark.parametrize("method", ["three-stage", "synthesis"])
@pytest.mark.slow
def test_two_processes_share_every_kind_of_stage(method, shapes, large_pool, drawn_masks, tmp_path):
    labeled, val, tiny = (
        (shapes.labeled, shapes.val, TINY) if method == "synthesis" else (drawn_masks, drawn_masks, TINY_MASKS)
    )
    options = ["--labeled", labeled, "--unlabeled", large_pool]
    options += ["--val", val, "--method", method, "--steps", "20", "--out", tmp_path, "--json"]
    options += [
        *(part for key, value in tiny.items() for part in (f"--{key}", value)),
        *as_options(SETTINGS[method] | SMALL),
    ]
    done = subprocess.run([*TORCHRUN, "-m", "cucssod", "train", *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    result, alone = json.loads(done.stdout), cucssod.evaluate(tmp_path, val, **CPU)
    assert result[alone.metric] == pytest.approx(getattr(alone, alone.metric), abs=1e-3)
    assert result["pseudo_labels_used"] > 0 and list(tmp_path.glob("labels/*/000001.npz"))
