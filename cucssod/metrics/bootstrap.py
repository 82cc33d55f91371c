"""Paired bootstrap confidence intervals for a difference in score, by resampling the validation images."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from cucssod.data.dataset import Annotations, Dataset
from cucssod.metrics.coco import compute_image_ids, match_boxes

RESAMPLE_COUNT, INTERVAL_COVERAGE = 400, 0.95
MAX_CHUNK_ELEMENTS = 2**22  # resamples times detections
RECALL_THRESHOLDS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class Difference:
    difference: float
    low: float
    high: float


def bootstrap_map_difference(ground_truth: Dataset, first: Annotations, second: Annotations) -> Difference:
    """Return the mAP of `first` minus that of `second`, with its confidence interval."""

    def compute_differences(weights: np.ndarray) -> np.ndarray:
        first_maps, second_maps = (compute_weighted_maps(ground_truth, boxes, weights) for boxes in (first, second))
        return first_maps - second_maps

    return bootstrap_difference(len(ground_truth), compute_differences)


def bootstrap_difference(image_count: int, compute_differences: Callable[[np.ndarray], np.ndarray]) -> Difference:
    """Return a difference in score with its confidence interval.

    `compute_differences` maps image weights [S, N] to [S], and scores both models on the same S resamples.
    """
    weights = np.random.default_rng(0).multinomial(image_count, np.full(image_count, 1 / image_count), RESAMPLE_COUNT)
    observed, *resampled = compute_differences(np.vstack([np.ones(image_count), weights]).astype(np.float32))
    low, high = np.nanquantile(resampled, [(1 - INTERVAL_COVERAGE) / 2, (1 + INTERVAL_COVERAGE) / 2]).tolist()
    return Difference(float(observed), low, high)


def compute_weighted_maps(ground_truth: Dataset, detections: Annotations, weights: np.ndarray) -> np.ndarray:
    """Return the mAP [S] of each resample. `weights` [S, N] is the multiplicity of each image.

    Boxes are matched once, for all resamples.
    """
    index_by_id = dict(zip(compute_image_ids(ground_truth).tolist(), range(len(ground_truth)), strict=True))
    ap_sums, class_counts = np.zeros((2, len(weights)))
    for _, evaluation in match_boxes(ground_truth, detections, by_size=False):
        records_by_class = defaultdict(list)
        for record in filter(None, evaluation.eval_imgs):
            records_by_class[record["category_id"]].append(record)
        for records in records_by_class.values():
            aps = _compute_class_aps(records, [index_by_id[record["image_id"]] for record in records], weights)
            ap_sums += np.nan_to_num(aps)
            class_counts += ~np.isnan(aps)
    return np.where(class_counts > 0, ap_sums / class_counts.clip(min=1), np.nan)


def _compute_class_aps(records: Sequence[dict], record_images: Sequence[int], weights: np.ndarray) -> np.ndarray:
    """Return the AP [S] of one class, or NaN for a resample that has no object of the class."""
    objects_per_record = [np.count_nonzero(np.logical_not(record["gtIgnore"])) for record in records]
    object_counts = weights[:, record_images] @ np.array(objects_per_record)
    order = np.argsort(-np.concatenate([record["dtScores"] for record in records]), kind="stable")
    image_indices = np.repeat(record_images, [len(record["dtScores"]) for record in records])[order]
    matched, ignored = (
        np.hstack([np.array(record[key], bool).reshape(10, -1) for record in records])[:, order]
        for key in ("dtMatches", "dtIgnore")
    )
    chunks = np.array_split(np.arange(len(weights)), 1 + len(weights) * len(image_indices) // MAX_CHUNK_ELEMENTS)
    return np.concatenate(
        [_compute_chunk_aps(weights[chunk], object_counts[chunk], image_indices, matched, ignored) for chunk in chunks]
    )


def _compute_chunk_aps(
    weights: np.ndarray, object_counts: np.ndarray, image_indices: np.ndarray, matched: np.ndarray, ignored: np.ndarray
) -> np.ndarray:
    """Return the AP [S] of each resample, given its `object_counts` [S].

    `image_indices` [D], `matched` [IoU, D] and `ignored` [IoU, D] describe the detections in descending score order.
    """
    ranks, ap_sum = weights[:, image_indices].cumsum(axis=1), np.zeros(len(weights))  # [S, D] and [S]
    # Each iteration is one IoU threshold. Precision peaks only at true positives, so it is computed only there.
    for is_correct, is_ignored in zip(matched & ~ignored, ignored, strict=True):
        ignored_counts = np.pad(weights[:, image_indices[is_ignored]].cumsum(axis=1), ((0, 0), (1, 0)))
        true_positives = weights[:, image_indices[is_correct]].cumsum(axis=1, dtype=np.float64)  # [S, TP]
        detection_counts = ranks[:, is_correct] - ignored_counts[:, is_ignored.cumsum()[is_correct]]
        precision = true_positives / detection_counts.clip(min=1)
        envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        recall = true_positives / object_counts.clip(min=1)[:, None]
        threshold_counts = np.diff(np.searchsorted(RECALL_THRESHOLDS, recall, side="right"), axis=1, prepend=0)
        ap_sum += (envelope * threshold_counts).sum(axis=1) / len(RECALL_THRESHOLDS)
    return np.where(object_counts > 0, ap_sum / len(matched), np.nan)
