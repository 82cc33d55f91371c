"""Selecting the images to label next with a detector, including images in which it detects nothing."""

import logging
from dataclasses import replace

import numpy as np

from cucssod.data.active_learning import WEAK_BOXES_PER_IMAGE, rank_within_groups, sample_candidates, select_images
from cucssod.data.dataset import Annotations, Dataset
from cucssod.inference.model_file import DetectorMetadata
from cucssod.models.base import Detector
from cucssod.models.settings import DropoutSettings, JitterSettings
from cucssod.tasks.detection.predictor import detect_objects
from cucssod.tasks.inference import InferenceJob

log = logging.getLogger(__name__)
CHUNK_SIZE = 256  # images whose candidates are all in memory


def select_with_detector(
    job: InferenceJob,
    detector: Detector,
    metadata: DetectorMetadata,
    predictions: Dataset,
    candidates: np.ndarray,
    count: int,
) -> np.ndarray:
    """Return up to `count` of the `candidates`, which index `predictions`, in the order in which to label them."""
    if not count:
        return candidates[:0]
    pool = predictions if len(candidates) == len(predictions) else predictions.select_images(candidates)
    undetected = sample_candidates(np.flatnonzero(pool.image_counts == 0), count, job.seed)
    if len(undetected):
        log.info(f"Searching {len(undetected)} images without a detection for objects that the model has not learned.")
    # Only a rule makes the detector return embeddings. Its uncertainties are not used, so they get the fewest passes.
    fewest_passes = {"dropout": DropoutSettings(passes=2), "jitter": JitterSettings(copies=2)}
    rule, parts = metadata.rule.with_candidate_threshold(0).model_copy(update=fewest_passes), []
    images = replace(pool, classes=metadata.classes).drop_labels()
    for start in range(0, len(undetected), CHUNK_SIZE):
        indices = undetected[start : start + CHUNK_SIZE]
        boxes, _ = detect_objects(detector, images.select_images(indices), metadata.views, job.hardware, rule, job.seed)
        boxes = boxes[np.isin(metadata.class_names, predictions.class_names)[boxes.label]]
        is_best = rank_within_groups(boxes.image, -boxes.score) < WEAK_BOXES_PER_IMAGE
        parts.append(boxes[is_best].remap_indices(image=indices))
    return candidates[select_images(pool, Annotations.concatenate(parts), count)]
