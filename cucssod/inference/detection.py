"""Running a detector over a dataset in one process."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torchvision.ops import batched_nms

from cucssod.data.dataset import Annotations, Dataset
from cucssod.data.images import ImageError
from cucssod.loading.batch import AugmentedBatch, collate_images
from cucssod.loading.loader import get_pixels_per_batch, iter_prediction_batches, plan_prediction_batches
from cucssod.loading.settings import ViewSettings
from cucssod.loading.tile_merge import merge_tile_detections
from cucssod.loading.tiling import Tiles, build_covering_tiles, can_halve_windows
from cucssod.metrics.detection_limit import COCO_MAX_DETECTIONS
from cucssod.models.base import Detector
from cucssod.models.settings import DetectionSettings, DropoutSettings, JitterSettings
from cucssod.ops.boxes import get_box_sizes
from cucssod.ops.transfer import copy_to_device
from cucssod.settings import ConfigModel, Fraction
from cucssod.structures import Detections

log = logging.getLogger(__name__)
# An image is near the limits when its detections above this score take this fraction of the detector's capacity.
CONFIDENT_SCORE, CAPACITY_FRACTION = 0.4, 0.75
EMBEDDING_WIDTH = 64
MAX_OBJECTS = 2000  # in an image or tile; the limits are not raised beyond it


class PseudoLabelThresholds(ConfigModel):
    """The thresholds that select pseudo-boxes. They are stored with the model."""

    candidate_score: Fraction = 0.5
    min_scores: list[Fraction]  # of each class
    max_uncertainty: float = 0.05
    min_refined_score: Fraction = 0  # of the refinement classifier, if the model has one
    dropout: DropoutSettings = DropoutSettings()
    jitter: JitterSettings = JitterSettings()

    def with_candidate_threshold(self, score: float) -> PseudoLabelThresholds:
        """Return thresholds that accept the same boxes, with every detection above `score` as a candidate."""
        thresholds = [max(threshold, self.candidate_score) for threshold in self.min_scores]
        return self.model_copy(update={"candidate_score": score, "min_scores": thresholds})


@torch.no_grad()
def detect_shard(
    detector: Detector,
    dataset: Dataset,
    views: ViewSettings,
    shard: slice = slice(None),
    *,
    rule: PseudoLabelThresholds | None = None,
    reseed: Callable[[], None] = lambda: None,
    advance: Callable[[float], None] | None = None,
    zoom: int = 1,
) -> tuple[Annotations, dict[int, str]]:
    """Return the detections in `shard` of the batches, and the error message of each unreadable image.

    With `rule`, each candidate's uncertainty is estimated and thresholded. `reseed` runs before each batch's random
    draws, and `advance` receives the completed fraction of the work. Images that use up a detector's queries are
    predicted again in smaller windows; `zoom` is the factor by which those have shrunk so far.
    """
    device = detector.device
    min_score = rule.candidate_score if rule else detector.settings.detections.min_score
    images = build_covering_tiles(dataset, views) if views.tile else dataset
    unreadable: dict[int, str] = {}
    confident_counts = np.zeros(len(images), np.int64)

    def skip_image(index: int, error: ImageError) -> None:
        unreadable[int(images.source_indices[index]) if isinstance(images, Tiles) else index] = str(error)

    def detect_batch[Features](detector: Detector[Features], batch: AugmentedBatch, features: Features) -> Annotations:
        detections = detector.predict_boxes(features, min_score)
        if is_capacity_fixed(detector):
            confident_counts[batch.rows] = detector.predict_boxes(features, CONFIDENT_SCORE).mask.sum(1).cpu().numpy()
        if rule:
            reseed()
        measures = _estimate_uncertainty(detector, batch, features, detections, rule) if rule else {}
        boxes = to_source_annotations(batch, detections, batch.rows, **measures)
        # Images near the limits are predicted again with higher limits. The others keep their result.
        if not len(dense := np.array(batch.rows)[is_near_detection_limit(detector, detections)]):
            return boxes
        redetected = detect_batch(raise_detection_limits(detector), batch, features)
        return Annotations.concatenate(
            [boxes[~np.isin(boxes.image, dense)], redetected[np.isin(redetected.image, dense)]]
        )

    if isinstance(images, Tiles):  # an image's tiles stay in one process, which merges them
        indices = np.flatnonzero(np.isin(images.source_indices, np.arange(len(dataset))[shard])).tolist()
        jobs = sorted(plan_prediction_batches(images, indices, views, get_pixels_per_batch(device)))
    else:
        jobs = plan_prediction_batches(images, range(len(images)), views, get_pixels_per_batch(device))[shard]
    parts = []
    for number, batch in enumerate(iter_prediction_batches(images, jobs, views, device, skip_image), 1):
        parts.append(detect_batch(detector, batch, detector.extract_features(collate_images(batch))))
        if advance:
            advance(number / len(jobs))
    boxes = Annotations.concatenate(parts)
    if isinstance(images, Tiles):
        boxes = merge_tile_detections(images, boxes, views)
        boxes = _suppress_duplicates(replace(dataset, boxes=boxes), detector.settings.detections)

    is_saturated = confident_counts > CAPACITY_FRACTION * detector.object_capacity
    dense = images.source_indices[is_saturated & images.is_finest] if isinstance(images, Tiles) else is_saturated
    if is_saturated.any() and zoom**2 * detector.object_capacity < MAX_OBJECTS:
        detect_image = partial(detect_shard, detector, rule=rule, reseed=reseed, zoom=2 * zoom)
        boxes = _detect_dense_images(replace(dataset, boxes=boxes.sort_by_image()), dense, views, detect_image)
    return boxes, unreadable


def _detect_dense_images(
    predicted: Dataset,
    dense: np.ndarray,
    views: ViewSettings,
    detect_image: Callable[[Dataset, ViewSettings], tuple[Annotations, object]],
) -> Annotations:
    """Return the boxes of `predicted`, with those of the images `dense` predicted again in smaller windows."""
    indices = np.intersect1d(np.arange(len(predicted))[dense], predicted.boxes.image)
    indices = indices[can_halve_windows(predicted, views)[indices]]
    parts = [predicted.boxes[~np.isin(predicted.boxes.image, indices)]]
    for index in indices:  # one at a time, so that an image's tiles do not depend on the other images
        image = predicted.select_images(np.array([index]))
        image = replace(image, boxes=image.boxes[image.boxes.score >= min(CONFIDENT_SCORE, image.boxes.score.max())])
        boxes, _ = detect_image(image, views.with_half_windows(image))
        parts.append(replace(boxes, image=boxes.image + index))
    return Annotations.concatenate(parts)


def is_capacity_fixed(detector: Detector) -> bool:
    """Return whether the detector's limits are at their maximum, such as its number of queries."""
    return detector.object_capacity == detector.max_object_capacity


def is_near_detection_limit(detector: Detector, detections: Detections) -> np.ndarray:
    """Return [B] whether each image is near the detection limits, and those may be raised."""
    may_rise = detector.object_capacity <= MAX_OBJECTS and detector.settings.detections.limit >= COCO_MAX_DETECTIONS
    may_rise &= not is_capacity_fixed(detector)
    confident = (detections.mask & (detections.scores > CONFIDENT_SCORE)).sum(1).cpu().numpy()
    return (confident > CAPACITY_FRACTION * detector.object_capacity) & may_rise


def raise_detection_limits(detector: Detector) -> Detector:
    return detector.raise_detection_limits(3 * detector.object_capacity)


def iterate_feature_batches[Features](
    detector: Detector[Features], images: Dataset, indices: list[int], views: ViewSettings
) -> Iterator[tuple[AugmentedBatch, Features]]:
    """Yield each batch of the images at `indices` with its features. An unreadable image is logged and skipped."""
    device = detector.device
    jobs = plan_prediction_batches(images, indices, views, get_pixels_per_batch(device))
    for batch in iter_prediction_batches(
        images, jobs, views, device, lambda index, error: log.warning(f"Skipped: {error}")
    ):
        yield batch, detector.extract_features(collate_images(batch))


def _suppress_duplicates(dataset: Dataset, settings: DetectionSettings) -> Annotations:
    """Apply NMS to the boxes of each image, since overlapping tiles detect most objects more than once."""
    parts = []
    for boxes in filter(len, map(dataset.get_image_boxes, range(len(dataset)))):
        best = batched_nms(*map(torch.from_numpy, (boxes.xyxy, boxes.score, boxes.label)), settings.nms_iou).numpy()
        confident = int(np.count_nonzero(boxes.score[best] > CONFIDENT_SCORE))
        parts.append(boxes[best[: max(settings.limit, 2 * confident * (settings.limit >= COCO_MAX_DETECTIONS))]])
    return Annotations.concatenate(parts)


def to_source_annotations(
    views: AugmentedBatch, detections: Detections, indices: Sequence[int], **measures: torch.Tensor
) -> Annotations:
    """Return `detections` on the host, in the original images' pixels. Each of `measures` is [B, K, ...]."""
    return unpad_detections(views.to_original(detections), indices, **measures)


def unpad_detections(detections: Detections, indices: Sequence[int], **measures: torch.Tensor) -> Annotations:
    xywh = torch.cat([detections.xyxy[..., :2], get_box_sizes(detections.xyxy)], -1)
    columns = {"label": detections.labels, "xywh": xywh, "score": detections.scores} | measures
    return Annotations.from_columns(**unpad_columns(detections.mask, indices, **columns))


def unpad_columns(mask: torch.Tensor, indices: Sequence[int], **columns: torch.Tensor) -> dict[str, np.ndarray]:
    """Convert `columns` [B, K, ...] to [N, ...] on the host, and add the column `image` from `indices` [B]."""
    is_valid = mask.cpu().numpy()
    on_host = {name: column.cpu().numpy()[is_valid] for name, column in columns.items()}
    return {"image": np.repeat(indices, is_valid.sum(1))} | on_host


def _estimate_uncertainty[Features](
    detector: Detector[Features],
    views: AugmentedBatch,
    features: Features,
    detections: Detections,
    rule: PseudoLabelThresholds,
) -> dict[str, torch.Tensor]:
    uncertainty = detector.estimate_class_uncertainty(detections, detections.embeddings, rule.dropout)
    # Averaging adjacent units approximately preserves distances, and takes far less memory.
    pooled = F.adaptive_avg_pool1d(detections.embeddings.float(), EMBEDDING_WIDTH)
    measures = {
        "embedding": F.normalize(pooled, dim=2).half(),
        "uncertainty": uncertainty,
        "box_uncertainty": detector.estimate_box_uncertainty(features, detections, rule.jitter),
        "accepted": (detections.scores > copy_to_device(rule.min_scores, uncertainty.device)[detections.labels])
        & (uncertainty < rule.max_uncertainty),
    }
    if detector.refiner:
        measures["refined_score"] = detector.refiner.score_boxes(views.images, detections)
        measures["accepted"] &= measures["refined_score"] >= rule.min_refined_score
    return measures
