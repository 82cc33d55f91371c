"""The `eval` command for boxes. Scoring a file does not import torch."""

import logging
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from cucssod.data.align import match_images
from cucssod.data.dataset import Annotations, Dataset, match_classes
from cucssod.data.formats.coco import read_predictions
from cucssod.data.formats.yolo_predictions import is_yolo_predictions
from cucssod.errors import InputError
from cucssod.metrics.coco import CocoScores, check_shared_classes, score_boxes
from cucssod.metrics.detection_limit import COCO_MAX_DETECTIONS
from cucssod.metrics.label_quality import LabelCounts, match_predictions
from cucssod.metrics.miss_rate import CURVE_EXPONENTS, MissRates, score_miss_rates
from cucssod.report.charts import build_log_chart
from cucssod.report.evaluation import describe_evaluation
from cucssod.tasks.evaluator import EvalOptions, Evaluator

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelQuality:
    precision: float
    recall: float
    per_class: dict[str, LabelCounts]


@dataclass(frozen=True)
class EvalResult(CocoScores):
    metric: ClassVar[str] = "map"
    images: int
    detections: int
    label_quality: LabelQuality | None  # of a pseudo-label file's accepted boxes
    _: KW_ONLY
    training_images: int = 0  # of `images`: those that the model was trained on, and their near-duplicates
    unseen_score: float | None = None  # `metric` on the others; None if there is no such overlap, or no other image


@dataclass(frozen=True)
class MissRateResult(MissRates, EvalResult):
    metric: ClassVar[str] = "miss_rate"


class DetectionEvaluator(Evaluator):
    def score_predictions(self, source: Path, is_model: bool) -> EvalResult:
        ground_truth = self.locate_images() if is_model else self.ground_truth
        quality = None
        if is_model:
            predictions = _run_detector(source, ground_truth, self.options)
        elif is_yolo_predictions(source):
            predictions = self.read_text_predictions(source).with_classes(ground_truth.classes).boxes
        else:
            content = read_predictions(source, self.unfiltered)
            if isinstance(content, Dataset):
                ground_truth, predictions = _align_datasets(content, ground_truth)
                quality = _compute_label_quality(ground_truth, predictions[predictions.accepted])
            else:
                predictions = content.remap_indices(label=match_classes(self.unfiltered.classes, ground_truth.classes))
            _check_scores(source, predictions)

        scores = score_boxes(ground_truth, predictions)
        if scores.max_detections > COCO_MAX_DETECTIONS:
            log.warning(
                f"An image has over {COCO_MAX_DETECTIONS} objects of one class, so scoring counts "
                f"{scores.max_detections} detections per image and class. COCO's limit would give a lower score."
            )
        if self.page:
            located = self.find_image_files(ground_truth)
            self.evaluations[str(source)] = describe_evaluation(located, predictions, scores)
        result = EvalResult(
            **vars(scores), images=len(ground_truth), detections=len(predictions), label_quality=quality
        )
        if self.options.metric == "miss-rate":
            rates = score_miss_rates(ground_truth, predictions, self.options.subset)
            chart = build_log_chart({f"log-average {rates.miss_rate:.3f}": rates.curve}, *CURVE_EXPONENTS)
            self.miss_rates[str(source)], result = chart, MissRateResult(**vars(result), **vars(rates))

        def score_subset(keep: np.ndarray) -> float:
            subset, boxes = (
                ground_truth.select_subset(keep),
                replace(ground_truth, boxes=predictions).select_subset(keep).boxes,
            )
            if self.options.metric == "miss-rate":
                return score_miss_rates(subset, boxes, self.options.subset).miss_rate
            return score_boxes(subset, boxes).map

        return self.add_unseen_score(result, source, ground_truth, score_subset) if is_model else result


def _run_detector(run: Path, ground_truth: Dataset, options: EvalOptions) -> Annotations:
    # Imported here, so that scoring a file does not import torch.
    from cucssod.engine.device import open_device_context
    from cucssod.tasks.detection.predictor import detect_objects, log_detection_limit, open_detector
    from cucssod.tasks.inference import require_all_images

    with open_device_context(options.device, options.precision) as hardware:
        detector, metadata = open_detector(run, hardware)
        check_shared_classes(ground_truth, metadata.classes, str(run))
        result = detect_objects(detector, ground_truth, metadata.views, hardware, advance=options.advance)
        predictions = require_all_images(result)
    log_detection_limit(replace(ground_truth, boxes=predictions))
    return predictions.remap_indices(label=match_classes(metadata.classes, ground_truth.classes))


def _align_datasets(predictions: Dataset, ground_truth: Dataset) -> tuple[Dataset, Annotations]:
    """Return the ground truth of the images that both datasets list, and the predicted boxes with its indices."""
    check_shared_classes(ground_truth, predictions.classes, str(predictions.source))
    table = match_images(predictions, ground_truth)
    shared = np.isin(np.arange(len(ground_truth)), table)
    if not (shared.all() and (table >= 0).all()):
        log.info(
            f"Scoring the {shared.sum()} images that both files list, of {len(predictions)} and {len(ground_truth)}."
        )
    boxes = predictions.with_classes(ground_truth.classes).boxes.remap_indices(image=table)
    boxes = boxes.remap_indices(image=np.cumsum(shared) - 1)
    ground_truth = ground_truth.select_subset(shared)
    if not len(ground_truth.boxes):
        raise InputError(
            f"{ground_truth.source} has no box in the images of {predictions.source}. Give labels of those images."
        )
    return ground_truth, boxes


def _check_scores(path: Path, predictions: Annotations) -> None:
    if unscored := np.count_nonzero(~np.isfinite(predictions.score)):
        raise InputError(
            f"{path}: {unscored} boxes have no `score`, which AP ranks them by. "
            "Give the predictions first and the ground truth second."
        )


def _compute_label_quality(ground_truth: Dataset, labels: Annotations) -> LabelQuality:
    matches = match_predictions(ground_truth, labels)
    rows, total = matches.count_by_class(len(ground_truth.classes)), matches.count_outcomes()
    per_class = {name: LabelCounts(*row) for name, row in zip(ground_truth.class_names, rows.tolist(), strict=True)}
    return LabelQuality(total.precision, total.recall, per_class)
