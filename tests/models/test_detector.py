import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torchvision.models.detection import roi_heads
from torchvision.models.detection._utils import BoxCoder, Matcher
from torchvision.ops import FeaturePyramidNetwork, batched_nms, box_iou, clip_boxes_to_image, remove_small_boxes
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool
from torchvision.ops.poolers import LevelMapper

from cucssod.models.faster_rcnn import roi_head
from cucssod.models.faster_rcnn.fpn import FPN
from cucssod.models.faster_rcnn.model import FasterRCNN
from cucssod.models.faster_rcnn.roi_head import RoiOutputs, Rois, compute_box_loss, compute_class_loss
from cucssod.models.faster_rcnn.rpn import generate_level_anchors
from cucssod.models.layers import apply_dropout
from cucssod.models.settings import PyramidSettings
from cucssod.structures import Targets
from tests.helpers import as_boxes, build_tiny_settings, create_random_boxes, make_image_batch


def build_random_detector(**settings):
    """Build an untrained detector whose outputs vary between positions."""
    detector = FasterRCNN(
        build_tiny_settings(**{"model.rpn.anchor_ratios": [0.5, 2], **settings}).model, num_classes=3
    ).eval()
    head = detector.roi_head
    for layer in (detector.rpn.conv, detector.rpn.objectness, detector.rpn.deltas, head.classifier, head.regressor):
        torch.nn.init.normal_(layer.weight, std=0.08)
    return detector


def run_dense_rpn(rpn, features):
    """Yield each level's logits [B, N] and deltas [B, N, 4], computed by dense convolutions."""
    for level in features.levels:
        hidden = F.conv2d(level, rpn.conv.weight, rpn.conv.bias, padding=1).relu()
        logits, deltas = (
            F.conv2d(hidden, layer.weight[..., None, None], layer.bias).permute(0, 2, 3, 1)
            for layer in (rpn.objectness, rpn.deltas)
        )
        yield logits.flatten(1), deltas.reshape(len(level), -1, 4)


def test_fpn_equals_torchvision():
    fpn = FPN([3, 4, 5], PyramidSettings(strides=(8, 16, 32), width=6))
    reference = FeaturePyramidNetwork([3, 4, 5], 6, LastLevelMaxPool())
    reference.load_state_dict(dict(zip(reference.state_dict(), fpn.state_dict().values(), strict=True)))
    maps = [torch.randn(2, 3 + level, 12 >> level, 20 >> level) for level in range(3)]
    assert_close(fpn(maps, 96, 160), list(reference(dict(enumerate(maps))).values()))


def test_anchors_have_their_size_and_ratio_and_skip_the_padding():
    detector = build_random_detector(**{"model.rpn.anchor_scales": [4], "model.rpn.anchor_ratios": [4]})
    anchors, inside = detector.rpn.generate_anchors(detector.extract_features(make_image_batch((64, 32), (20, 9))))
    assert anchors[8 + 2].tolist() == [16 - 8, 8 - 32, 16 + 8, 8 + 32]  # stride 8, row 1, column 2
    assert inside.sum(1).tolist() == [8 * 4 + 4 * 2, 3 * 2 + 2 * 1]  # strides 8 and 16


def test_sparse_rpn_loss_equals_the_dense_loss_in_value_and_gradients():
    # The RPN samples every anchor, so the result is deterministic.
    detector = build_random_detector(**{"model.rpn.samples": 10_000})
    rpn = detector.rpn
    features = detector.extract_features(make_image_batch((96, 64), (96, 64)))
    ground_truth = create_random_boxes(2, 3, side=55)
    actual = sum(rpn.compute_losses(features, as_boxes(ground_truth)).compute_means().values())

    logits, deltas = (torch.cat(parts, 1) for parts in zip(*run_dense_rpn(rpn, features), strict=True))
    anchors, total, count = rpn.generate_anchors(features)[0], 0, 0
    for image_index in range(2):
        matched = Matcher(0.7, 0.3, True)(box_iou(ground_truth[image_index], anchors))
        is_sampled, positive = matched != Matcher.BETWEEN_THRESHOLDS, matched >= 0
        target_deltas = BoxCoder((1, 1, 1, 1)).encode_single(
            ground_truth[image_index, matched[positive]], anchors[positive]
        )
        total += F.binary_cross_entropy_with_logits(
            logits[image_index, is_sampled], positive[is_sampled].float(), reduction="sum"
        )
        total += F.l1_loss(deltas[image_index, positive], target_deltas, reduction="sum")
        count += is_sampled.sum()

    assert_close(actual, total / count)
    parameters = [*rpn.parameters(), *detector.fpn.parameters()]
    gradients = [torch.autograd.grad(loss, parameters, retain_graph=True) for loss in (actual, total / count)]
    assert_close(*gradients, atol=1e-5, rtol=1e-3)


@torch.no_grad()
@pytest.mark.parametrize("fixed_shape", [False, True])
@pytest.mark.parametrize("pre_nms_count", [40, 100])  # the second level has 48 anchors
def test_proposals_equal_a_plain_loop_over_images(pre_nms_count, fixed_shape, monkeypatch):
    monkeypatch.setattr("cucssod.ops.selection.should_keep_padding", lambda tensor: fixed_shape)
    detector = build_random_detector()
    features = detector.extract_features(make_image_batch((96, 64), (96, 64)))
    proposals = detector.rpn(features, pre_nms_count, detector.settings.rpn.proposals, training=True)
    for image_index in range(2):
        parts = []
        for level, (logits, deltas) in enumerate(run_dense_rpn(detector.rpn, features)):
            scores, best = logits[image_index].topk(min(pre_nms_count, logits.shape[1]))
            anchors = generate_level_anchors(detector.rpn.shapes, *features.level_shapes[level])[0][best]
            boxes = clip_boxes_to_image(
                BoxCoder((1, 1, 1, 1)).decode_single(deltas[image_index, best], anchors), (64, 96)
            )
            valid_indices = remove_small_boxes(boxes, 0.01)
            parts.append((boxes[valid_indices], scores[valid_indices], torch.full_like(valid_indices, level)))
        boxes, scores, levels = map(torch.cat, zip(*parts, strict=True))
        expected = boxes[batched_nms(boxes, scores, levels, 0.7)[:24]]
        assert_close(proposals.xyxy[image_index][proposals.mask[image_index]], expected, atol=1e-3, rtol=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("class_boxes", [True, False])
@pytest.mark.parametrize("min_score", [0.05, 0.3, 1])
def test_detections_equal_torchvision_post_processing(min_score, class_boxes):
    overrides = {"model.detections.refine": False, "model.detections.vote_iou": 1, "model.detections.limit": 15}
    detector = build_random_detector(**overrides | {"model.roi.class_boxes": class_boxes})
    head, features = detector.roi_head, detector.extract_features(make_image_batch((96, 64), (70, 50)))
    proposals = detector.generate_proposals(features, training=False)
    detections = detector.predict_boxes(features, min_score)

    reference = roi_heads.RoIHeads(None, None, None, 0.5, 0.5, 1, 1, None, min_score, 0.5, 15)
    for image_index, shape in enumerate([(64, 96), (50, 70)]):
        boxes, mask = proposals.xyxy[image_index][proposals.mask[image_index]], detections.mask[image_index]
        hidden = head.compute_hidden(head.embed_rois(features, boxes, torch.full((len(boxes),), image_index)))
        deltas = head.regressor(hidden).repeat(1, 1 if class_boxes else 3)
        # torchvision has background first.
        (xyxy,), (scores,), (labels,) = reference.postprocess_detections(
            head.classifier(hidden).roll(1, 1), F.pad(deltas, (4, 0)), [boxes], [shape]
        )
        assert len(scores) or min_score == 1
        assert_close(
            (detections.xyxy[image_index][mask], detections.scores[image_index][mask]),
            (xyxy, scores),
            atol=1e-3,
            rtol=1e-4,
        )
        assert torch.equal(detections.labels[image_index][mask], labels - 1)
        recomputed_scores = head.predict_probabilities(detections.embeddings[image_index][mask]).gather(
            1, labels[:, None] - 1
        )[:, 0]
        assert_close(recomputed_scores, scores)


def test_rois_are_pooled_from_the_levels_of_the_fpn_paper(monkeypatch):
    detector = build_random_detector(**{"model.pyramid.strides": [4, 8, 16, 32], "model.roi.cells": 14})
    features, boxes, levels = (
        detector.extract_features(make_image_batch((64, 64))),
        create_random_boxes(200, side=1500),
        [],
    )
    roi_align = features.roi_align
    monkeypatch.setattr(features, "roi_align", lambda *args: levels.append(args[2]) or roi_align(*args))
    detector.roi_head.embed_rois(features, boxes, torch.zeros(200, dtype=torch.long))
    assert torch.equal(torch.cat(levels), LevelMapper(2, 5)([boxes]))


def build_rois(labels, mask, deltas):
    labels = torch.tensor([labels])
    return Rois(torch.zeros(*labels.shape, 4), labels, torch.tensor([mask]), labels < 3, labels * 0, deltas)


@pytest.mark.parametrize("seed", range(5))
def test_weighting_a_roi_equals_repeating_it(seed):
    torch.manual_seed(seed)
    logits, labels, repeats = torch.randn(1, 40, 4), [i % 4 for i in range(40)], torch.randint(0, 5, (1, 40))
    rois = build_rois(labels, [i < 36 for i in range(40)], torch.zeros(1, 40, 4))
    rows = [i for i in range(36) for _ in range(repeats[0, i])]
    expected = F.cross_entropy(logits[0, rows], rois.labels[0, rows])
    assert_close(compute_class_loss(RoiOutputs(logits, rois.deltas), rois, repeats / 4), expected)


def test_class_weights_of_targets_apply_to_their_rois_alone():
    detector = build_random_detector()
    boxes = as_boxes(create_random_boxes(2, 3, side=55), labels=torch.arange(3).expand(2, -1))
    targets = Targets.from_boxes(boxes, torch.tensor([[0.0, 0.5]] * 2))  # the third box of each image gets 1
    outputs = detector(make_image_batch((96, 64), (70, 60)), targets)
    logits, labels = outputs.roi_outputs.logits[outputs.rois.mask], outputs.rois.labels[outputs.rois.mask]
    assert labels.unique().tolist() == [0, 1, 2, 3]
    expected = F.cross_entropy(logits, labels, torch.tensor([0, 0.5, 1, 1]))
    assert_close(detector.compute_losses(outputs, targets)["class"], expected)


def test_box_loss_sums_positives_and_divides_by_all_samples():
    rois = build_rois([0, 2, 3, 3, 3], [True, True, True, True, False], torch.ones(1, 5, 4))
    predicted = torch.tensor([0.5, 3, 9, 9, 9]).view(1, 5, 1).expand(-1, -1, 4)
    assert compute_box_loss(RoiOutputs(torch.zeros(1, 5, 4), predicted), rois) == (4 * 0.5 + 4 * 2) / 4


def test_dropout_zeroes_units_independently_and_preserves_the_mean():
    dropped = apply_dropout(torch.ones(50_001, 4), 0.3)
    assert_close(dropped.unique(), torch.tensor([0, 1 / 0.7]))
    assert_close(dropped.mean(0), torch.ones(4), atol=0.015, rtol=0)
    assert_close(dropped.T.corrcoef(), torch.eye(4), atol=0.02, rtol=0)


def test_chunked_roi_embedding_equals_a_single_pass(monkeypatch):
    detector = build_random_detector().requires_grad_(False)
    rois = (
        detector.extract_features(make_image_batch((64, 64))),
        create_random_boxes(50, side=60),
        torch.zeros(50, dtype=torch.long),
    )
    expected = detector.roi_head.embed_rois(*rois)
    monkeypatch.setattr(roi_head, "ROIS_PER_CHUNK", 7)
    with torch.no_grad():
        assert_close(detector.roi_head.embed_rois(*rois), expected)
