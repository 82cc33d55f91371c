"""The commands on a detector from transformers. CUCSSOD_ALL_ARCHITECTURES=1 also trains DETR, D-FINE and RF-DETR."""

import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from PIL import Image

import cucssod
from cucssod.engine.run_directory import RunDirectory
from cucssod.inference.model_file import read_metadata
from tests.helpers import CPU, ROOT, TORCHRUN, as_options, read_json, write_mosaic_dataset
from tests.models.tiny_transformers import save_tiny_model

on_request = pytest.mark.skipif(not os.environ.get("CUCSSOD_ALL_ARCHITECTURES"), reason="it trains for minutes")
# The steps in which each architecture learns the shapes from random weights.
STEP_COUNTS = {"rt_detr": 240, "d_fine": 250, "rf_detr": 800, "detr": 1200}
FROM_SCRATCH = {
    "optimizer.rate": 3e-3,
    "optimizer.backbone_rate": 1,
    "model.transformers.class_rate": 1,
    "views.size": 96,
    "views.scale": [0.9, 1],
    "views.stretch": 1.1,
    "views.paste": 0,
    "views.colors": ["identity"],
    "validation.times": 1,
}
SHORT_RUN = FROM_SCRATCH | {"optimizer.rate": 1e-4, "batch.labeled": 2, "batch.unlabeled": 2, "rounds.encoder": ""}


def build_train_command(shapes, model, out, settings):
    options = ["--labeled", shapes.labeled, "--val", shapes.val, "--model", model, "--out", out, "--device", "cpu"]
    return ["-m", "cucssod", "train", *map(str, options), "--precision", "fp32", *as_options(settings)]


@pytest.fixture(
    scope="module", params=["rt_detr", *(pytest.param(name, marks=on_request) for name in list(STEP_COUNTS)[1:])]
)
def fine_tuned(request, shapes, tmp_path_factory):
    """Return a run that was killed and then resumed, after its pretrained model was deleted."""
    root = tmp_path_factory.mktemp(request.param)
    model, directory = save_tiny_model(request.param, root / "source"), RunDirectory(root / "run")
    settings = FROM_SCRATCH | {"budget.steps": STEP_COUNTS[request.param], "log.checkpoint_seconds": 2}
    with subprocess.Popen(
        [sys.executable, *build_train_command(shapes, model, directory.path, settings)], cwd=ROOT
    ) as process:
        while not directory.state.exists() and process.poll() is None:
            time.sleep(0.05)
        process.kill()
    shutil.rmtree(model)
    return cucssod.train(shapes.labeled, val=shapes.val, out=directory.path, resume=True, **CPU)


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    return save_tiny_model("detr", tmp_path_factory.mktemp("untrained"), noise=0.1)


@pytest.mark.slow
def test_killed_run_resumes_learns_and_reloads(fine_tuned, shapes, tmp_path):
    print(fine_tuned)
    assert 0 < fine_tuned.resumed_from_step < fine_tuned.steps and fine_tuned.map_50 > 0.1
    model_file = shutil.copy(fine_tuned.run / "model.safetensors", tmp_path)
    assert cucssod.evaluate(model_file, shapes.val, **CPU).map == pytest.approx(fine_tuned.map, abs=1e-4)


@pytest.mark.slow
def test_default_threshold_gives_one_detection_per_validation_object(fine_tuned, shapes, tmp_path):
    result = cucssod.predict(fine_tuned.run, shapes.val, out=tmp_path, draw=False, **CPU)
    assert result.boxes == len(read_json(shapes.val)["annotations"])


@pytest.mark.slow
def test_onnx_runtime_gives_the_same_detections(fine_tuned, shapes, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    session = runtime.InferenceSession(cucssod.export(fine_tuned.run, out=tmp_path / "model.onnx").out)
    predictor = cucssod.load(fine_tuned.run, **CPU)
    for index, path in enumerate(sorted((shapes.root / "val").iterdir())[:6]):
        pixels = np.array(Image.open(path))[: 96 - 25 * (index % 2)]
        boxes, scores, _, names = (output[:3] for output in session.run(None, {"image": pixels}))
        expected = predictor(pixels, min_score=0)
        np.testing.assert_allclose(scores, expected.scores[:3], atol=0.02)
        np.testing.assert_allclose(boxes, expected.boxes[:3], atol=0.3)
        assert names.tolist() == expected.names[:3]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["soft-teacher-cuc", "stac", pytest.param("instant-teaching", marks=on_request)])
def test_semi_supervised_method_continues_from_init(method, fine_tuned, shapes, tmp_path):
    settings = SHORT_RUN | {"instant.score": 0.2, "pseudo.class_score": 0.1}
    settings |= {"budget.steps": 14 if method == "soft-teacher-cuc" else 6}  # a round labels one image per step
    options = {"init": fine_tuned.run, "method": method, "settings": settings}
    result = cucssod.train(shapes.labeled, shapes.pool, val=shapes.val, out=tmp_path, **options, **CPU)
    rows = RunDirectory(tmp_path).read_metrics()
    assert rows[0]["val/student/map"] == pytest.approx(fine_tuned.map, abs=1e-4)
    assert result.pseudo_labels_used > 0 and any(row.get("loss/unlabeled_set_prediction", 0) > 0 for row in rows)
    if method == "stac":  # 6 steps of 2 unlabeled images, with 80% of the labeled images' boxes per image
        expected = round(0.8 * 12 * len(read_json(shapes.labeled)["annotations"]) / 40)
        assert max(row.get("stored_boxes", 0) for row in rows) == expected


@pytest.mark.slow
def test_scene_with_more_objects_than_queries_is_tiled(untrained, shapes, tmp_path):
    mosaic = write_mosaic_dataset(shapes, tmp_path / "mosaic", 4, 4)
    assert len(read_json(mosaic)["annotations"]) == 35  # for 12 queries
    result = cucssod.train(mosaic, model=untrained, out=tmp_path / "run", settings=SHORT_RUN, steps=2, **CPU)
    views = read_metadata(result.run / "model.safetensors").views
    assert (views.tile, views.size) == (96, 384)


@pytest.mark.slow
def test_image_that_uses_up_the_queries_is_predicted_in_tiles(fine_tuned, shapes, tmp_path, monkeypatch):
    mosaic = write_mosaic_dataset(shapes, tmp_path / "mosaic", 2, 2)
    monkeypatch.setattr("cucssod.inference.detection.CAPACITY_FRACTION", 1)
    whole = cucssod.evaluate(fine_tuned.run, mosaic, **CPU)
    monkeypatch.setattr("cucssod.inference.detection.CAPACITY_FRACTION", 0)  # so that one confident query suffices
    tiled = cucssod.evaluate(fine_tuned.run, mosaic, **CPU)
    assert tiled.detections > 20 >= whole.detections and tiled.map_50 > whole.map_50


@pytest.mark.slow
def test_baseline_starts_from_the_same_pretrained_model(untrained, shapes, tmp_path):
    options = {"init": f"hf:{untrained}", "method": "stac", "settings": SHORT_RUN, "steps": 2, "baseline": True}
    result = cucssod.train(shapes.labeled, shapes.pool, val=shapes.val, out=tmp_path, **options, **CPU)
    names = [
        read_metadata(path / "model.safetensors").model.transformers.name for path in (tmp_path, tmp_path / "baseline")
    ]
    assert result.baseline.steps > 0 and names == [untrained.name] * 2


@on_request
@pytest.mark.slow
def test_two_processes_train_one_model(shapes, tmp_path):
    model = save_tiny_model("rf_detr", tmp_path / "source")  # its loss has a collective call of its own
    command = build_train_command(shapes, model, tmp_path / "run", SHORT_RUN | {"budget.steps": 6})
    subprocess.run([*TORCHRUN, *command, "--unlabeled", shapes.pool, "--method", "stac"], cwd=ROOT, check=True)
    assert read_json(tmp_path / "run" / "summary.json")["steps"] == 6


def test_pretrained_model_labels_and_ranks_images_without_training(untrained, shapes, tmp_path):
    run = f"hf:{untrained}"
    labels = cucssod.pseudolabel(run, shapes.pool, out=tmp_path / "labels.json", classes=["star"], keep_all=True, **CPU)
    assert labels.images == 24 and [item["name"] for item in read_json(labels.out)["categories"]] == ["star"]
    review = cucssod.uncertainty(run, shapes.pool, out=tmp_path / "review", min_score=0, select=2, **CPU)
    assert len(review.selected) == 2 and review.mean_uncertainty > 0
    assert cucssod.evaluate(run, shapes.val, classes=["star"], **CPU).per_class.keys() == {"star"}


def test_model_selects_the_fine_tuning_defaults():
    settings = cucssod.config(preset="cpu", settings={"model.transformers.name": "a/b", "optimizer.warmup": 0.5})
    assert (settings.model.detector, settings.optimizer.name, settings.optimizer.warmup) == (
        "transformers",
        "adamw",
        0.5,
    )
    assert settings.views.flip == settings.views.marked_flip == 0 < settings.optimizer.max_gradient_norm


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "soft-teacher"}, "needs FasterRCNN"),
        ({"method": "unbiased-teacher"}, "needs FasterRCNN"),
        ({"method": "synthesis"}, "needs FasterRCNN"),
        ({"settings": {"views.marked_flip": 0.5}}, "views.marked_flip needs faster-rcnn"),
        ({"settings": {"model.detector": "faster-rcnn"}}, "contradicts"),
        ({"weights": "weights.safetensors"}, "Give only one of them"),
        ({"init": "hf:a/b"}, "Give only one of them"),
        ({"init": ROOT / "tests/stored/v1/run"}, "is a faster-rcnn model"),
        ({"method": "stac", "teacher": "hf:a/b"}, "omit --teacher"),
        ({"model": ""}, "--model is empty"),
    ],
)
def test_contradictory_options_are_rejected_before_any_download_or_write(options, message, shapes, tmp_path):
    with pytest.raises(cucssod.InputError, match=message):
        cucssod.train(shapes.labeled, shapes.pool, out=tmp_path / "run", **{"model": "nobody/nothing"} | options, **CPU)
    assert not (tmp_path / "run").exists()
