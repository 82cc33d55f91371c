from dataclasses import replace
from math import log

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps
from torch.testing import assert_close

import cucssod
from cucssod.data.locate import locate_images
from cucssod.data.read import read_labeled
from cucssod.engine.ema import update_teacher
from cucssod.loading.batch import collate_images
from cucssod.methods import Candidates, soft_teacher_cuc
from cucssod.methods.base import TrainingData
from cucssod.methods.pseudo_labels import apply_filters
from cucssod.models.faster_rcnn.roi_head import RoiOutputs, Rois, compute_box_loss, compute_class_loss
from tests.helpers import (
    LOW_THRESHOLD_SETTINGS,
    TINY,
    build_tiny_method,
    create_random_boxes,
    load_first_batch,
    make_image_batch,
    write_json,
)


@pytest.fixture
def data(shapes):
    dataset = locate_images(read_labeled(shapes.labeled))
    return TrainingData(dataset, dataset)


def build_per_step_method(*arguments, **settings):
    method = build_tiny_method(*arguments, **settings)
    return getattr(method, "delegate", method)


def build_candidates(scores, uncertainty, jitter):
    scores, uncertainty, jitter = (torch.tensor([values]) for values in (scores, uncertainty, jitter))
    return Candidates(
        create_random_boxes(*scores.shape), scores.long(), scores > 0, scores, scores, jitter, uncertainty
    )


@pytest.mark.parametrize(
    ("name", "settings", "expected_class_mask"),
    [
        ("soft-teacher", {}, [1, 1, 0, 0, 0]),
        ("soft-teacher-cuc", {}, [1, 0, 1, 0, 0]),
        ("soft-teacher-cuc", {"cuc.filter": False}, [1, 1, 1, 1, 0]),
    ],
)
def test_each_loss_has_its_own_pseudo_boxes(name, settings, expected_class_mask):
    candidates = build_candidates(
        [0.95, 0.95, 0.8, 0.8, 0.6], [0.01, 0.06, 0.01, 0.06, 0.01], [0.03, 0.01, 0.03, 0.01, 0.01]
    )
    masks, metrics = apply_filters(
        candidates, build_tiny_method(name, preset="paper", **settings).filters(candidates), num_classes=4
    )
    assert {loss: mask[0].int().tolist() for loss, mask in masks.items()} == {
        "class": expected_class_mask,
        "rpn": [1, 1, 0, 0, 0],
        "box": [0, 1, 0, 1, 1],
    }
    assert (metrics["pseudo/candidates"], metrics["pseudo/jitter"]) == (5, 3)


@pytest.mark.parametrize(
    ("weighted", "expected"),
    [
        # The object has u = 0.2. The teacher gives the two others 0.5 for background, with variances 0.1 and 0.
        (True, (0.8 * log(2) + 0.45 * log(4) + 0.5 * log(8)) / (0.8 + 0.45 + 0.5)),
        (False, (1 * log(2) + 0.5 * log(4) + 0.5 * log(8)) / 2),
    ],
)
def test_weighted_loss_equals_manual_calculation(weighted, expected, monkeypatch):
    method = build_per_step_method(preset="paper", **{"cuc.weighted_loss": weighted})
    classifier = method.teacher.roi_head.classifier
    classifier.weight.zero_()
    classifier.bias.copy_(torch.tensor([1.0, 1, 1, 1, 4]).log())
    monkeypatch.setattr(soft_teacher_cuc, "compute_class_variance", lambda *_: torch.tensor([0.1, 0]))
    labels, mask = torch.tensor([[2, 4, 4, 4]]), torch.tensor([[True, True, True, False]])
    rois = Rois(
        create_random_boxes(1, 4, side=50), labels, mask, labels < 4, torch.tensor([[1, 0, 0, 0]]), torch.zeros(1, 4, 4)
    )
    candidates = build_candidates([0.9, 0.8], uncertainty=[0.03, 0.2], jitter=[0.0, 0.0])
    weights = method.compute_roi_weights(method.teacher.extract_features(make_image_batch((64, 64))), rois, candidates)

    # The student gives the right class 1/2, 1/4 and 1/8.
    odds = torch.tensor([[[1, 1, 4, 1, 1], [3, 3, 3, 3, 4], [7, 7, 7, 7, 4], [1, 1, 1, 1, 1]]])
    assert compute_class_loss(RoiOutputs(odds.log(), rois.deltas), rois, weights).item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "settings", "step", "length", "expected"),
    [
        # backbone, RPN, RoI head, batch-norm statistics; the teacher starts at 0 and the student is at 1
        ("soft-teacher-cuc", {}, 3, 180_000, [0.25, 0.25, 0.5, 0.25]),
        ("soft-teacher-cuc", {}, 5000, 180_000, [0.001, 0.001, 0.5, 0.001]),
        ("soft-teacher-cuc", {"teacher.memory": 0.1}, 150, 200, [0.05, 0.05, 0.5, 0.05]),
        ("soft-teacher-cuc", {"emad.batch_norm": False}, 9, 180_000, [0.1, 0.1, 0.5, 1]),
        ("soft-teacher-cuc", {"emad.enabled": False}, 9, 180_000, [0.1, 0.1, 0.1, 1]),
        ("soft-teacher", {}, 9, 180_000, [0.1, 0.1, 0.1, 1]),
    ],
)
def test_ema_update_equals_manual_calculation(name, settings, step, length, expected, data):
    method = build_tiny_method(name, preset="paper", **settings)
    for value, model in enumerate((method.teacher, method.student)):
        for tensor in model.state_dict().values():
            tensor.fill_(value)
    update_teacher(method.build_stages(data)[-1].get_ema_groups(step, length))
    teacher, network = method.teacher, method.teacher.backbone.network
    tensors = [network.bn1.weight, teacher.rpn.conv.weight, teacher.roi_head.first.weight, network.bn1.running_var]
    assert [tensor.mean().item() for tensor in tensors] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["soft-teacher", "soft-teacher-cuc"])
def test_one_student_pass_equals_the_papers_separate_passes(name, data):
    # With everything sampled, no dropout and frozen batch norm, the two routes must agree exactly.
    exact = {"model.rpn.samples": 10_000, "model.roi.samples": 1000, "model.roi.dropout": 0, "pseudo.weight": 4}
    fixed = {"model.backbone.pretrained": True, "cuc.weighted_loss": False, "model.detections.limit": 6}
    method = build_per_step_method(
        name, preset="paper", **LOW_THRESHOLD_SETTINGS | exact | fixed | {"views.scale": [1, 1]}
    )
    batch, student, teacher = load_first_batch(method, data), method.student, method.teacher
    weak, strong = batch["weak"], batch["strong"]
    with torch.no_grad():
        weak_features = teacher.extract_features(collate_images(weak))
        candidates = method.predict_candidates(weak_features)
        indices = torch.arange(candidates.mask.shape[1]).expand_as(candidates.mask)
        candidates = replace(candidates, jitter=(indices % 2) * 2.0, scores=torch.where(indices < 3, 0.9, 0.1))
    method.predict_candidates = lambda features: candidates
    actual = method.compute_losses(batch).terms

    expected = dict(method.compute_supervised_losses(batch).terms)
    confident, stable = (
        weak.transform_boxes(candidates.where(keep), to=strong) for keep in (indices < 3, indices % 2 == 0)
    )
    features = student.extract_features(collate_images(strong))
    proposals = student.generate_proposals(features, training=True)
    rois, box_rois = (student.roi_head.sample_rois(proposals, targets) for targets in (confident, stable))
    probabilities = teacher.roi_head(weak_features, replace(rois, xyxy=strong.transform_boxes(rois, to=weak).xyxy))[
        0
    ].logits.softmax(-1)
    unlabeled = student.rpn.compute_losses(features, confident).compute_means() | {
        "class": compute_class_loss(
            student.roi_head(features, rois)[0], rois, probabilities[..., -1].where(~rois.positive, 1)
        ),
        "box": compute_box_loss(student.roi_head(features, box_rois)[0], box_rois),
    }
    expected |= {f"unlabeled_{key}": 4 * loss for key, loss in unlabeled.items()}

    assert all(loss > 0 for loss in expected.values())
    assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    parameters = [parameter for parameter in student.parameters() if parameter.requires_grad]
    gradients = [torch.autograd.grad(sum(terms.values()), parameters) for terms in (actual, expected)]
    assert_close(*gradients, atol=2e-4, rtol=1e-2)


@pytest.mark.parametrize("precision", [torch.bfloat16, None])
def test_a_step_with_no_object_and_no_pseudo_box_trains_background(precision, data):
    method = build_per_step_method(**{"pseudo.candidate_score": 1})
    empty = replace(data.labeled, boxes=data.labeled.boxes[:0])
    with torch.autocast("cpu", precision, enabled=precision is not None):
        losses = method.compute_losses(load_first_batch(method, TrainingData(empty, empty)))
    assert {name for name, loss in losses.terms.items() if loss == 0} == {
        "box", "rpn_box", "unlabeled_box", "unlabeled_rpn_box"
    }  # fmt: skip
    sum(losses.terms.values()).backward()
    gradients = [parameter.grad for parameter in method.student.parameters() if parameter.grad is not None]
    assert len(gradients) > 10 and all(gradient.isfinite().all() for gradient in gradients)
    assert losses.metrics["pseudo/used"] == 0


@pytest.mark.slow
def test_flagged_flips_preserve_orientation_dependent_classes(tmp_path):
    """Each class is the horizontal flip of the other, so unflagged flips would give chance accuracy."""
    rng, boxes = np.random.default_rng(0), []
    for index in range(24):
        image, (x, y) = Image.new("RGB", (64, 64), "white"), rng.integers(0, 36, 2).tolist()
        ImageDraw.Draw(image).polygon([x, y, x, y + 28, x + 28, y + 14], "black")
        (ImageOps.mirror(image) if index % 2 else image).save(tmp_path / f"{index}.png")
        boxes.append({"image_id": index, "category_id": index % 2, "bbox": [36 - x if index % 2 else x, y, 28, 28]})
    images = [{"id": index, "file_name": f"{index}.png"} for index in range(24)]
    categories = [{"id": 0, "name": "right"}, {"id": 1, "name": "left"}]
    data = write_json(tmp_path / "arrows.json", {"images": images, "annotations": boxes, "categories": categories})
    preset = cucssod.config(preset="cpu").views
    settings = {"views.flip": preset.flip, "views.marked_flip": preset.marked_flip, "batch.labeled": 4}
    assert preset.marked_flip > 0
    run = cucssod.train(data, out=tmp_path / "run", steps=200, size=64, settings=settings, **TINY).run
    labels = cucssod.pseudolabel(run, data, out=tmp_path / "labels.json", device="cpu").out
    quality = cucssod.evaluate(labels, data).label_quality
    assert quality.precision > 0.95 and quality.recall > 0.8
