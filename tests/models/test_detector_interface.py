"""A second detector architecture works in every command, given only an entry in the factory's table."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cucssod
from cucssod.engine.run_directory import RunDirectory
from cucssod.models.backbone import Backbone
from cucssod.models.base import Detector
from cucssod.models.build import DETECTORS
from cucssod.ops.boxes import Boxes, clip_boxes, gather_per_image
from cucssod.ops.nms import apply_batched_nms
from cucssod.structures import Detections
from tests.helpers import CPU, TINY, read_json

STRIDE = 16


class GridDetector(Detector):
    """Predicts one box per cell of one feature map, without anchors, proposals or RoIs."""

    def __init__(self, settings, num_classes, backbone_weights=None):
        super().__init__(settings, num_classes)
        self.backbone = Backbone(settings.backbone, [STRIDE], backbone_weights)
        self.classifier = nn.Linear(self.backbone.channels[0], num_classes + 1)
        self.regressor = nn.Linear(self.backbone.channels[0], 4)

    def extract_features(self, images):
        (feature_map,) = self.backbone(self.backbone.preprocess_images(images))
        ys, xs = ((torch.arange(side) + 0.5) * STRIDE for side in feature_map.shape[2:])
        centers, embeddings = torch.cartesian_prod(ys, xs).flip(1), feature_map.flatten(2).mT
        xyxy = centers.repeat(1, 2) + STRIDE * (self.regressor(embeddings) + torch.tensor([-1, -1, 1, 1]))
        return xyxy, embeddings, centers, images.sizes

    def forward(self, images, targets):
        xyxy, embeddings, centers, _ = self.extract_features(images)
        return torch.cat([centers.expand(len(xyxy), -1, -1), xyxy, self.classifier(embeddings)], 2)

    def compute_losses(self, outputs, targets):
        centers, xyxy, logits = outputs.split([2, 4, self.num_classes + 1], 2)
        distances = torch.cdist(centers, (targets.xyxy[..., :2] + targets.xyxy[..., 2:]) / 2)
        distance, index = distances.where(targets.mask[:, None], torch.inf).min(2)
        is_positive = distance < 0.75 * STRIDE
        labels = gather_per_image(targets.labels, index).where(is_positive, self.num_classes)
        weights = gather_per_image(targets.class_weights, index).where(is_positive, 0.3)
        errors = (xyxy - gather_per_image(targets.xyxy, index)).abs().mean(2) / STRIDE
        return {
            "class": (weights * F.cross_entropy(logits.mT, labels, reduction="none")).sum() / weights.sum(),
            "box": errors[is_positive].sum() / is_positive.sum().clamp(min=1),
        }

    def predict_boxes(self, features, score_threshold, *, training=False):
        xyxy, embeddings, _, sizes = features
        scores, labels = self.classifier(embeddings).softmax(2)[..., :-1].max(2)
        order = scores.argsort(dim=1, descending=True)
        boxes = Boxes(
            gather_per_image(xyxy, order),
            gather_per_image(labels, order),
            gather_per_image(scores, order) > score_threshold,
        )
        index, mask = apply_batched_nms(boxes, self.settings.detections.nms_iou, self.settings.detections.limit)
        xyxy, labels, scores, embeddings = (
            gather_per_image(x, gather_per_image(order, index)) for x in (xyxy, labels, scores, embeddings)
        )
        return Detections(clip_boxes(xyxy, sizes), labels, mask, scores, embeddings)

    def rescore_boxes(self, features, boxes):
        xyxy, embeddings, _, _ = features
        nearest = torch.cdist(boxes.xyxy, xyxy).argmin(2)
        return gather_per_image(xyxy, nearest), self.classifier(gather_per_image(embeddings, nearest)).softmax(2)

    def estimate_class_uncertainty(self, boxes, embeddings, settings):
        passes = self.classifier(F.dropout(embeddings.expand(settings.passes, -1, -1, -1), settings.dropout))
        return passes.softmax(3).var(0).gather(2, boxes.labels[..., None])[..., 0]

    def estimate_box_uncertainty(self, features, boxes, settings):
        return torch.zeros(boxes.mask.shape)

    def get_module_groups(self):
        return {"backbone": [self.backbone], "neck": [], "head": [self.classifier, self.regressor]}

    def get_class_parameters(self):
        return {"classifier.weight": 1, "classifier.bias": 1}

    def build_export_module(self):
        raise NotImplementedError


@pytest.fixture
def train_grid_detector(shapes, tmp_path, monkeypatch):
    monkeypatch.setitem(DETECTORS, "grid", GridDetector)

    def train(settings, **options):
        options = TINY | {"out": tmp_path / "run", "settings": {"model.detector": "grid"} | settings} | options
        return cucssod.train(shapes.labeled, shapes.pool, val=shapes.val, **options)

    return train


@pytest.mark.slow
def test_second_detector_trains_in_rounds_and_runs_in_the_inference_commands(train_grid_detector, shapes, tmp_path):
    rounds = {"rounds.count": 1, "rounds.encoder": "", "rounds.after_steps": 0, "pseudo.class_score": 0.25}
    rounds["rounds.jitter_penalty"] = 0  # after so few steps, the boxes differ widely between the views
    views = {"views.paste": 2, "batch.labeled": 4, "batch.unlabeled": 2}
    result = train_grid_detector(rounds | views | {"teacher.burn_in": 0.9, "validation.times": 1}, steps=100)
    assert result.method == "soft-teacher-cuc" and result.pseudo_labels_used > 0
    assert any(row.get("loss/unlabeled_box", 0) > 0 for row in RunDirectory(result.run).read_metrics())

    scores = cucssod.evaluate(result.run, shapes.val, **CPU)
    assert scores.map == pytest.approx(result.map) and scores.map_50 > 0.1
    predictions = cucssod.predict(result.run, shapes.pool, out=tmp_path / "predicted", min_score=0.4, **CPU).predictions
    labels = cucssod.pseudolabel(result.run, shapes.pool, out=tmp_path / "labels.json", keep_all=True, **CPU).out
    actual, expected = ([box["bbox"] for box in read_json(path)["annotations"]] for path in (labels, predictions))
    assert len(expected) > 0
    np.testing.assert_allclose(actual, expected)


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("soft-teacher", {}, "needs FasterRCNN"),
        ("soft-teacher-cuc", {"rounds.count": 0}, "needs FasterRCNN"),
        ("unbiased-teacher", {}, "needs FasterRCNN"),
        ("synthesis", {}, "needs FasterRCNN"),
        ("stac", {"model.detector": "os:system"}, "model.detector='os:system' is unknown"),
    ],
)
def test_unsupported_detector_is_rejected_before_any_write(method, settings, message, train_grid_detector, tmp_path):
    with pytest.raises(cucssod.InputError, match=message):
        train_grid_detector(settings, method=method, steps=2)
    assert not (tmp_path / "run").exists()
