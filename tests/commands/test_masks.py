"""Every command on masks."""

import csv
import json
import shutil
import subprocess

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import jaccard_score

import cucssod
from cucssod.inference import segmentation
from cucssod.inference.model_file import load_segmenter, save_model
from cucssod.models.segmenter import Segmenter
from tests.helpers import CPU, TINY, TINY_MASKS, TORCHRUN, as_options, read_json


def read_masks(directory):
    return np.stack([Image.open(path) for path in sorted(directory.glob("*.png"))])


@pytest.fixture
def val(drawn_masks):
    return drawn_masks / "val"


def test_train_eval_and_predict_agree_with_scikit_learn(segmenter, drawn_masks, val, tmp_path):
    out = cucssod.predict(segmenter.run, val / "images", out=tmp_path / "found", **CPU).out
    expected = jaccard_score(read_masks(val / "masks").ravel(), read_masks(out / "masks").ravel(), average="macro")
    scores = [segmenter.miou, *(cucssod.evaluate(source, drawn_masks, **CPU).miou for source in (segmenter.run, out))]
    assert scores == pytest.approx([expected] * 3) and expected > 0.18  # all background gives less
    assert segmenter.map is None and segmenter.pseudo_labels_used > 0 and len(list(out.glob("drawn/*.jpg"))) == 12
    prediction = cucssod.load(segmenter.run, **CPU)(val / "images" / "0001.jpg")
    assert (prediction.mask == read_masks(out / "masks")[0]).mean() > 0.999 and prediction.classes[1] == "disc"
    assert (
        prediction.uncertainty.shape == prediction.confidence.shape == (96, 96) and prediction.uncertainty.max() > 0.001
    )


def test_pseudo_masks_ignore_uncertain_pixels_and_are_read_by_train(segmenter, drawn_masks, val, tmp_path):
    result = cucssod.pseudolabel(segmenter.run, val / "images", val=drawn_masks, out=tmp_path / "labels", **CPU)
    labels, truth = read_masks(result.out / "masks"), read_masks(val / "masks")
    confidence = cucssod.load(segmenter.run, **CPU)(val / "images" / "0001.jpg").confidence
    assert ((labels[0] == 255) == (confidence < 0.7)).mean() > 0.999
    assert result.accepted_share == pytest.approx((labels != 255).mean()) and result.accepted_share < 0.99
    precision = (labels == truth).sum() / (labels != 255).sum()
    assert (result.expected_precision, result.expected_recall) == pytest.approx((precision, (labels == truth).mean()))
    assert cucssod.evaluate(result.out, drawn_masks).precision == pytest.approx(precision)
    run = cucssod.train([drawn_masks, result.out], out=tmp_path / "run", steps=2, **TINY_MASKS).run
    assert read_json(run / "data.json")["labeled"]["images"] == 24 + 12


def test_min_precision_takes_the_lowest_confidence_that_reaches_it(segmenter, drawn_masks, val, tmp_path):
    cucssod.pseudolabel(segmenter.run, val / "images", val=drawn_masks, min_precision=0.97, out=tmp_path, **CPU)
    assert 0.97 <= cucssod.evaluate(tmp_path, drawn_masks).precision < 0.975


def test_precision_is_that_of_the_masks_written_also_with_all(segmenter, drawn_masks, val, tmp_path):
    options = {"val": drawn_masks, "keep_all": True, "out": tmp_path, **CPU}
    with pytest.raises(cucssod.InputError, match="--all would undo --min-precision"):
        cucssod.pseudolabel(segmenter.run, val / "images", min_precision=0.97, **options)
    result = cucssod.pseudolabel(segmenter.run, val / "images", **options)
    assert result.expected_precision == pytest.approx(cucssod.evaluate(tmp_path, drawn_masks).precision)


def test_emad_without_a_teacher_is_rejected(drawn_masks, val, tmp_path):
    settings = {"emad.enabled": True, "pseudo.source": "student"}
    with pytest.raises(cucssod.InputError, match=r"pseudo\.source=teacher"):
        cucssod.train(drawn_masks, val / "images", out=tmp_path / "run", settings=settings, steps=1, **TINY_MASKS)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("labeled", {"views.crop": 32, "batch.labeled": 1}),
        ("labeled", {"views.crop": 32, "batch.labeled": 2, "pseudo.labeled_share": 0.5}),
        ("unlabeled", {"views.crop": 40, "views.shrink": 0.8, "batch.unlabeled": 1}),
    ],
)
def test_pass_that_would_leave_batch_norm_one_value_is_rejected(name, settings, drawn_masks, val, tmp_path):
    with pytest.raises(cucssod.InputError, match=rf"single value.* batch\.{name}"):
        cucssod.train(drawn_masks, val / "images", out=tmp_path / "run", settings=settings, steps=1, **TINY_MASKS)


@pytest.mark.parametrize("images", [1, 2])
@pytest.mark.slow
def test_cutmix_without_a_second_image_logs_a_warning(images, drawn_masks, val, tmp_path, caplog):
    settings = {"batch.unlabeled": images, "views.cutmix": 0.5}
    cucssod.train(drawn_masks, val, out=tmp_path, steps=1, settings=settings, **TINY_MASKS)
    assert ("CutMix has no other" in caplog.text) == (images == 1)


@pytest.mark.slow
def test_default_model_trains_in_bf16_and_predicts_at_any_size(drawn_masks, val, tmp_path):
    """Its patches of 14 pixels divide neither the images nor the usual padding."""
    settings = {"model.backbone.pretrained": False, "views.crop": 60, "batch": {"labeled": 1, "unlabeled": 2}}
    settings["pseudo.after_steps"] = 0
    options = {"steps": 3, "size": 75, "device": "cpu", "precision": "bf16"}
    run = cucssod.train(drawn_masks, val, out=tmp_path, settings=settings | {"pseudo.confidence": 0}, **options)
    prediction = cucssod.load(run.run, **CPU)(np.zeros((50, 333, 3), np.uint8))
    assert (
        run.pseudo_labels_used > 0 and prediction.mask.shape == (50, 333) and np.isfinite(prediction.confidence).all()
    )


def test_uncertainty_ranks_heat_maps(segmenter, val, tmp_path):
    result = cucssod.uncertainty(segmenter.run, val, out=tmp_path, select=3, **CPU)
    with result.ranking.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    model = cucssod.load(segmenter.run, **CPU)
    expected = [model(val / row["file_name"]).uncertainty.mean() for row in rows]
    assert [float(row["mean_uncertainty"]) for row in rows] == pytest.approx(sorted(expected, reverse=True), rel=1e-2)
    assert len(rows) == 12 and all(Image.open(tmp_path / row["heat_map"]).size == (96, 96) for row in rows)
    assert len(list(tmp_path.glob("selected/*.jpg"))) == 3 and result.selected[0] == rows[0]["file_name"]


def test_large_image_is_predicted_in_sliding_windows_and_class_chunks(segmenter, val, tmp_path, monkeypatch):
    network, metadata = load_segmenter(segmenter.run / "model.safetensors")
    source_image = np.hstack([Image.open(path) for path in sorted((val / "images").iterdir())[:3]])
    views = metadata.views.model_copy(update={"size": 288, "crop": (64, 64)})
    save_model(path := tmp_path / "model.safetensors", network, metadata.model_copy(update={"views": views}))
    image, total, count = torch.from_numpy(source_image).permute(2, 0, 1), torch.zeros(5, 96, 288), torch.zeros(96, 288)
    for y in (0, 32):
        for x in (0, 42, 84, 126, 168, 210, 224):
            total[:, y : y + 64, x : x + 64] += network(image[None, :, y : y + 64, x : x + 64])[0].softmax(0)
            count[y : y + 64, x : x + 64] += 1
    monkeypatch.setattr(segmentation, "MAX_UPSAMPLED_VALUES", 2 * 96 * 288)
    prediction = cucssod.load(path, **CPU)(source_image)
    np.testing.assert_allclose(prediction.confidence, (total / count).amax(0), atol=1e-4)
    assert (prediction.mask == total.argmax(0).numpy()).mean() > 0.999


@pytest.mark.parametrize("architecture", ["deeplabv3+", "dpt", "dpt with detail"])
def test_onnx_runtime_predicts_the_same_masks_at_any_size(architecture, segmenter, val, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    network, metadata = load_segmenter(path := segmenter.run / "model.safetensors")
    if architecture.startswith("dpt"):
        backbone = metadata.model.backbone.model_copy(update={"name": "test_vit", "options": {}})
        changes = {"architecture": "dpt", "blocks": (1, 2, 3, 5), "detail": "detail" in architecture}
        model = metadata.model.model_copy(update=changes | {"backbone": backbone})
        network = Segmenter(model, 5)
        network.head.classifier.weight.data *= 100
        network.backbone.network.model.pos_embed.data *= 20
        save_model(path := tmp_path / "model.safetensors", network, metadata.model_copy(update={"model": model}))
    session = onnxruntime.InferenceSession(cucssod.export(path, out=tmp_path / "model.onnx").out)
    for size in ((96, 96), (333, 217), (40, 75)):
        image = np.asarray(Image.open(val / "images" / "0002.jpg").resize(size))
        (mask, confidence), expected = session.run(None, {"image": image}), cucssod.load(path, **CPU)(image)
        assert (mask == expected.mask).mean() > 0.98 and np.abs(confidence - expected.confidence).mean() < 0.01


@pytest.mark.slow
def test_timed_run_that_is_too_short_for_its_burn_in_stays_supervised(drawn_masks, val, tmp_path):
    options = TINY_MASKS | {"minutes": 0.03, "settings": {"pseudo.after_steps": 5000}, "val": "none"}
    result = cucssod.train(drawn_masks, val / "images", out=tmp_path, **options)
    assert result.pseudo_labels_used == 0 and "Raise --minutes" in result.warnings[0]


def test_init_matches_classes_by_name(segmenter, drawn_masks, tmp_path):
    data = shutil.copytree(drawn_masks, tmp_path / "data")
    (data / "classes.txt").write_text("9 new\n4 star\n3 diamond\n0 background\n1 disc\n2 triangle")
    options = {"init": segmenter.run, "settings": {"optimizer.rate": 1e-9}, "steps": 1}
    run = cucssod.train(data, out=tmp_path / "run", **options, **TINY_MASKS).run
    before, after = (
        load_segmenter(path / "model.safetensors")[0].head.classifier.weight for path in (segmenter.run, run)
    )
    torch.testing.assert_close(after[1:], before[[4, 3, 0, 1, 2]])


def test_classes_merges_the_others_into_background(segmenter, drawn_masks, val, tmp_path):
    prediction = read_masks(
        cucssod.predict(segmenter.run, val / "images", out=tmp_path, draw=False, **CPU).out / "masks"
    )
    expected = jaccard_score(read_masks(val / "masks").ravel() == 1, prediction.ravel() == 1, average="macro")
    for source in (segmenter.run, tmp_path):
        assert cucssod.evaluate(source, drawn_masks, classes=["disc"], **CPU).miou == pytest.approx(expected)


def test_cli_prints_segmentation_results(cli, segmenter, drawn_masks, shapes, tmp_path):
    tiny = [part for key, value in TINY_MASKS.items() for part in (f"--{key}", value)]
    data, run = ["--labeled", drawn_masks, "--unlabeled", shapes.pool, "--val", drawn_masks], segmenter.run
    commands = {
        "Format masks: 36 images": ["check", drawn_masks],
        "mIoU": [
            "train",
            *data,
            *tiny,
            "--steps",
            2,
            "--baseline",
            "--out",
            tmp_path / "run",
            *as_options({"log.every": 1}),
        ],
        "Pixel accuracy": ["eval", run, tmp_path / "run", drawn_masks, "--out", tmp_path],
        "pixel accuracy": ["eval", run, drawn_masks],
        "gives precision": ["pseudolabel", run, shapes.pool, "--val", drawn_masks, "--out", tmp_path / "labels"],
        "Mean CUC": ["uncertainty", run, shapes.pool, "--out", tmp_path / "review"],
        "They are drawn in": ["predict", run, shapes.pool, "--out", tmp_path / "found"],
        'architecture = "dpt"': ["config", "--method", "unimatch-v2", "--preset", "paper"],
        "Trained for about equal time": [
            "demo",
            "--task",
            "segmentation",
            "--minutes",
            0.05,
            "--out",
            tmp_path / "demo",
        ],
    }
    for words, command in commands.items():
        result = cli(*command)
        assert result.exit_code == 0 and words in result.stdout, result.output
    baseline = read_json(tmp_path / "run" / "summary.json")["baseline"]
    run_miou, baseline_miou = (read_json(tmp_path / path / "summary.json")["miou"] for path in ("run", "run/baseline"))
    assert (baseline["miou"], baseline["difference"]) == pytest.approx((baseline_miou, run_miou - baseline_miou))
    assert baseline_miou > 0 and "mIoU" in baseline["verdict"]


def test_mixing_boxes_and_masks_is_rejected(segmenter, trained, drawn_masks, shapes, tmp_path):
    out = {"out": tmp_path / "out"}
    invalid_calls = [
        ("has boxes, but .* has masks", lambda: cucssod.train([drawn_masks, shapes.labeled], **out, **TINY_MASKS)),
        ("segmentation needs polygons", lambda: cucssod.train(drawn_masks, val=shapes.val, **out, **TINY_MASKS)),
        (
            "is for detection, but the labels are masks",
            lambda: cucssod.train(drawn_masks, shapes.pool, method="soft-teacher", **out, **TINY_MASKS),
        ),
        (
            "is for segmentation, but the labels are boxes",
            lambda: cucssod.train(shapes.labeled, shapes.pool, method="unimatch", **out, **TINY),
        ),
        (
            "predicts boxes, but the data has masks",
            lambda: cucssod.train(drawn_masks, init=trained.run, **out, **TINY_MASKS),
        ),
        ("segmentation needs polygons", lambda: cucssod.evaluate(segmenter.run, shapes.val)),
        ("predicts boxes, but the data has masks", lambda: cucssod.evaluate(trained.run, drawn_masks)),
        ("segmentation needs polygons", lambda: cucssod.evaluate(shapes.val, drawn_masks)),
        ("miss-rate is for boxes", lambda: cucssod.evaluate(segmenter.run, drawn_masks, metric="miss-rate")),
        ("yolo is for boxes", lambda: cucssod.pseudolabel(segmenter.run, shapes.pool, format="yolo", **out)),
        ("has masks, unlike the model", lambda: cucssod.pseudolabel(trained.run, shapes.pool, val=drawn_masks, **out)),
    ]
    for message, invalid_call in invalid_calls:
        with pytest.raises(cucssod.InputError, match=message):
            invalid_call()
    assert not out["out"].exists()


def test_two_processes_write_the_same_masks(segmenter, shapes, tmp_path):
    options = ["predict", segmenter.run, shapes.pool, "--precision", "fp32", "--out", tmp_path / "shared", "--json"]
    done = subprocess.run([*TORCHRUN, "-m", "cucssod", *options], capture_output=True, check=True)
    alone = cucssod.predict(segmenter.run, shapes.pool, out=tmp_path / "alone", **CPU)
    assert json.loads(done.stdout)["images"] == 24
    assert (read_masks(tmp_path / "shared" / "masks") == read_masks(alone.out / "masks")).mean() > 0.9999
