"""Tests of the behavior specific to STAC, Unbiased Teacher and Instant-Teaching."""

from math import log

import numpy as np
import pytest
import torch

import cucssod
from cucssod.data.locate import locate_images
from cucssod.data.read import read_labeled
from cucssod.engine.pseudo_label_store import LabelStore
from cucssod.engine.run_directory import RunDirectory
from cucssod.methods import instant_teaching
from cucssod.methods.base import TrainingData
from cucssod.models.faster_rcnn.roi_head import RoiOutputs, Rois, compute_class_loss
from tests.helpers import CPU, TINY, as_boxes, build_tiny_method, load_first_batch, read_json


@pytest.fixture
def data(shapes, tmp_path):
    dataset = locate_images(read_labeled(shapes.labeled))
    return TrainingData(dataset, dataset.drop_labels(), store=LabelStore(tmp_path))


def test_stac_predicts_pseudo_labels_once_with_burn_in_model(trained, shapes, tmp_path):
    # With no burn-in, the model that labels is that of --init.
    options = {"method": "stac", "init": trained.run, "settings": {"self_training": {"burn_in": 0, "score": 0.6}}}
    result = cucssod.train(shapes.labeled, shapes.pool, out=tmp_path / "run", steps=12, **options, **TINY)
    prediction = cucssod.predict(
        trained.run, shapes.pool, out=tmp_path / "predictions", min_score=0.6, draw=False, **CPU
    )
    expected = sorted([box["image_id"] - 1, *box["bbox"]] for box in read_json(prediction.predictions)["annotations"])
    (stored,) = (
        np.column_stack([shard["image"], shard["xywh"]])
        for _, shard in RunDirectory(result.run).labels.iter_shards("pseudo-boxes")
    )
    np.testing.assert_allclose(sorted(stored.tolist()), expected, atol=0.05)
    assert len(expected) > 20 and result.pseudo_labels_used == len(expected)


@pytest.mark.slow
def test_stac_warns_without_pseudo_labels(shapes, tmp_path):
    result = cucssod.train(shapes.labeled, shapes.pool, out=tmp_path, steps=4, method="stac", **TINY)
    assert result.pseudo_labels_used == 0 and "No pseudo-box was used" in result.warnings[0]


def test_focal_loss_equals_manual_calculation():
    logits = torch.tensor([[[0.8, 0.2], [0.4, 0.6], [0.5, 0.5]]]).log()
    labels, mask = torch.tensor([[0, 0, 1]]), torch.tensor([[True, True, False]])
    loss = compute_class_loss(RoiOutputs(logits, None), Rois(None, labels, mask, None, None, None), focal_gamma=1.5)
    assert loss == pytest.approx(-(0.2**1.5 * log(0.8) + 0.6**1.5 * log(0.4)) / 2)


def test_unbiased_teacher_uses_focal_loss_and_no_unlabeled_regression(data):
    results = []
    for focus in (1.5, 0):
        torch.manual_seed(0)
        method = build_tiny_method("unbiased-teacher", unbiased={"score": 0.15, "focus": focus})
        results.append(losses := method.compute_losses(load_first_batch(method, data)))
    unlabeled = sum(term for name, term in losses.terms.items() if name.startswith("unlabeled"))
    head, rpn = method.student.roi_head, method.student.rpn
    weights = [head.classifier.weight, rpn.objectness.weight, head.regressor.weight, rpn.deltas.weight]
    assert losses.metrics["pseudo/used"] > 0
    assert [bool(g.any()) for g in torch.autograd.grad(unlabeled, weights, materialize_grads=True)] == [
        True,
        True,
        False,
        False,
    ]
    for name in ("class", "unlabeled_class"):  # an untrained head gives each of five labels 0.2
        assert (results[0].terms[name] / losses.terms[name]).item() == pytest.approx(0.8**1.5, abs=0.05)


@pytest.mark.parametrize(("mixup", "expected"), [(1, "apply_mixup"), (0, "apply_mosaic")])
def test_instant_teaching_has_no_teacher_and_mixes_every_strong_view(mixup, expected, data, monkeypatch):
    method, calls, mix_images = (
        build_tiny_method("instant-teaching", instant={"score": 0.15, "mixup": mixup}),
        [],
        getattr(instant_teaching, expected),
    )
    monkeypatch.setattr(instant_teaching, expected, lambda *arguments: calls.append(1) or mix_images(*arguments))
    batch = load_first_batch(method, data)
    assert method.compute_losses(batch).metrics["pseudo/used"] > 0 and len(calls) == 8 and method.student.training
    assert [name for name, _ in method.named_children()] == ["student"]
    method.student.roi_head.classifier.bias.data[-1] = 9  # this changes the pseudo-labels of the next step
    assert method.compute_losses(batch).metrics["pseudo/used"] == 0


@pytest.mark.parametrize("seed", range(8))
def test_mixed_boxes_align_with_their_objects(seed):
    """One image has red objects and the other green ones."""
    torch.manual_seed(seed)
    xyxy, arguments = torch.tensor([[[2, 2, 12, 12], [48, 38, 58, 48], [24, 20, 36, 30]]]), []
    for channel, size in enumerate([(50, 60), (56, 58)]):
        image = torch.zeros(3, *size, dtype=torch.uint8)
        for x0, y0, x1, y1 in xyxy[0]:
            image[channel, y0:y1, x0:x1] = 200
        arguments += [image, as_boxes(xyxy.float(), labels=torch.full((1, 3), channel))]
    for mix_images, expected_box_counts in (
        (instant_teaching.apply_mixup, [6]),
        (instant_teaching.apply_mosaic, [2, 3]),
    ):
        image, boxes, weights = mix_images(*arguments)
        assert boxes.mask.sum() in expected_box_counts and set(boxes.labels[boxes.mask].tolist()) == {0, 1}
        for (x0, y0, x1, y1), label, weight in zip(
            boxes.xyxy[boxes.mask].int(), boxes.labels[boxes.mask], weights[boxes.mask], strict=True
        ):
            assert ((image[label, y0:y1, x0:x1] - 200 * weight).abs() <= 1).all()
