"""The page section that shows the scores and the errors of a detector."""

from dataclasses import dataclass

import numpy as np

from cucssod.data.dataset import Annotations, Dataset
from cucssod.metrics.coco import ClassScore, CocoScores, compute_precision_curves
from cucssod.metrics.label_quality import BACKGROUND, POOR_BOX, WRONG_CLASS, LabelCounts, MatchResult, match_predictions
from cucssod.metrics.uncertainty import CONFIDENT_SCORE
from cucssod.report.charts import Chart, build_line_chart, drop_redundant_points
from cucssod.report.thumbnails import DrawnBox, Thumbnail, ThumbnailSpec, render_thumbnails

EXAMPLES_PER_ERROR_TYPE, MAX_CONFUSION_CLASSES = 8, 25
RECALL_THRESHOLDS = np.linspace(0, 1, 101).tolist()
ERROR_TITLES = {WRONG_CLASS: "Wrong class", BACKGROUND: "Background", POOR_BOX: "Poorly localised or duplicate box"}


@dataclass(frozen=True)
class Evaluation:
    scores: CocoScores
    image_count: int
    min_score: float  # of the detections in `counts`, `confusion` and `errors`
    counts: LabelCounts
    curves: Chart  # precision-recall curves, averaged over the classes
    classes: dict[str, tuple[ClassScore, Chart]]  # only the classes with ground truth
    confusion: list[tuple[str, list[int]]]  # a row per ground-truth class; the last row and column are "nothing"
    errors: dict[str, list[Thumbnail]]


def describe_evaluation(ground_truth: Dataset, detections: Annotations, scores: CocoScores) -> Evaluation:
    matches, class_names = (
        match_predictions(ground_truth, detections[detections.score > CONFIDENT_SCORE]),
        ground_truth.class_names,
    )
    curves = compute_precision_curves(ground_truth, detections)
    curves = {label: curve for label, curve in curves.items() if scores.per_class[class_names[label]].boxes}
    mean_curve = sum(curves.values(), np.zeros((2, len(RECALL_THRESHOLDS)))) / max(1, len(curves))
    return Evaluation(
        scores,
        len(ground_truth),
        CONFIDENT_SCORE,
        matches.count_outcomes(),
        _plot_precision(mean_curve),
        {
            class_names[label]: (scores.per_class[class_names[label]], drop_redundant_points(_plot_precision(curve)))
            for label, curve in curves.items()
        },
        _build_confusion_rows(matches, class_names),
        {
            title: render_thumbnails(ground_truth, specs)
            for title, specs in _select_worst_errors(matches, class_names).items()
        },
    )


def _plot_precision(precisions: np.ndarray) -> Chart:
    """Return the chart of `precisions` [2, 101], at IoU 0.5 and 0.75, over recall."""
    lines = zip(("IoU 0.5", "IoU 0.75"), precisions.tolist(), strict=True)
    return build_line_chart({name: list(zip(RECALL_THRESHOLDS, line, strict=True)) for name, line in lines}, 1, 1)


def _build_confusion_rows(matches: MatchResult, class_names: list[str]) -> list[tuple[str, list[int]]]:
    """Return the confusion matrix of the MAX_CONFUSION_CLASSES classes with the most errors, plus "nothing"."""
    pairs = matches.list_confusion_pairs(class_count := len(class_names))
    error_counts = np.bincount(pairs[:, pairs[0] != pairs[1]].ravel(), minlength=class_count + 1)
    present_labels = np.setdiff1d(pairs, [class_count])
    worst_labels = present_labels[np.argsort(-error_counts[present_labels], kind="stable")[:MAX_CONFUSION_CLASSES]]
    labels = np.append(np.sort(worst_labels), class_count)
    rows, columns = np.searchsorted(labels, pairs[:, np.isin(pairs, labels).all(axis=0)])
    matrix = np.zeros((len(labels), len(labels)), np.int64)
    np.add.at(matrix, (rows, columns), 1)
    return list(zip([*(class_names[label] for label in labels[:-1]), "nothing"], matrix.tolist(), strict=True))


def build_match_spec(
    matches: MatchResult, class_names: list[str], prediction_index: int, target_index: int
) -> ThumbnailSpec:
    """Return the thumbnail spec of a prediction, a ground-truth box or both. An index of -1 omits that box."""
    predictions, ground_truth = matches.predictions, matches.ground_truth
    caption_parts, boxes = [], []
    if prediction_index >= 0:
        class_name = class_names[predictions.label[prediction_index]]
        caption_parts.append(f"model: {class_name} {predictions.score[prediction_index]:.2f}")
        boxes.append(DrawnBox(predictions.xywh[prediction_index], is_ground_truth=False))
    if target_index >= 0:
        caption_parts.append(f"label: {class_names[ground_truth.label[target_index]]}")
        boxes.append(DrawnBox(ground_truth.xywh[target_index], is_ground_truth=True))
    image_index = predictions.image[prediction_index] if prediction_index >= 0 else ground_truth.image[target_index]
    return ThumbnailSpec(int(image_index), boxes, " · ".join(caption_parts))


def _select_worst_errors(matches: MatchResult, class_names: list[str]) -> dict[str, list[ThumbnailSpec]]:
    """Return the highest-scoring false positives of each type and the largest unmatched objects, by gallery title."""
    order, specs = np.argsort(-matches.predictions.score), {}
    for outcome, title in ERROR_TITLES.items():
        indices = order[matches.outcome[order] == outcome][:EXAMPLES_PER_ERROR_TYPE]
        specs[title] = [build_match_spec(matches, class_names, index, matches.target_index[index]) for index in indices]
    unmatched = np.setdiff1d(np.flatnonzero(matches.is_missed), matches.target_index)
    largest = unmatched[np.argsort(-matches.ground_truth.area[unmatched])][:EXAMPLES_PER_ERROR_TYPE]
    return specs | {"Missed": [build_match_spec(matches, class_names, -1, index) for index in largest]}
