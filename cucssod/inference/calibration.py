"""Score thresholds that come from the data, for detectors whose scores are on different scales."""

import numpy as np

from cucssod.data.dataset import Dataset
from cucssod.inference.detection import detect_shard
from cucssod.loading.sampling import create_rng
from cucssod.loading.settings import ViewSettings
from cucssod.models.base import Detector
from cucssod.models.settings import DetectorSettings
from cucssod.models.transformers.model import scale_odds

MAX_CALIBRATION_VIEWS = 64  # images or tiles
THRESHOLD_RANGE = (0.02, 0.98)


def find_count_threshold(scores: np.ndarray, expected_count: float) -> float:
    """Return the threshold that `expected_count` of `scores` exceed: the midpoint of the two scores around it."""
    descending: list[float] = [1, *sorted(scores.tolist(), reverse=True), 0]
    count = min(round(expected_count), len(scores))
    return (descending[count] + descending[count + 1]) / 2


def calibrate_scores(
    detector: Detector, views: ViewSettings, images: Dataset, reference: Dataset | None = None
) -> DetectorSettings:
    """Return the detector's settings with the odds factor at which `images` have one score above 0.5 per object.

    At that threshold, precision equals recall. The number of objects per image is that of `reference`, or by default
    that of the ground truth of `images`. The order of the detections, and so the mAP, does not change.
    """
    tiles_per_image = (views.size / views.tile) ** 2 if views.tile and isinstance(views.size, int) else 1
    sample_size = max(4, round(MAX_CALIBRATION_VIEWS / tiles_per_image))
    sample = images.select_images(np.sort(create_rng("calibration").permutation(len(images))[:sample_size]))
    reference = sample if reference is None else reference
    boxes, errors = detect_shard(detector, sample, views)
    expected_count = np.count_nonzero(~reference.boxes.crowd) / len(reference) * (len(sample) - len(errors))
    settings = detector.settings
    if not (expected_count and len(boxes)):
        return settings
    threshold = float(np.clip(find_count_threshold(boxes.score, expected_count), *THRESHOLD_RANGE))
    factor = (1 - threshold) / threshold
    transformers = settings.transformers.model_copy(update={"odds_factor": settings.transformers.odds_factor * factor})
    detections = settings.detections.model_copy(update={"min_score": scale_odds(settings.detections.min_score, factor)})
    return settings.model_copy(update={"transformers": transformers, "detections": detections})
