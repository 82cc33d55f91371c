"""Matching of predicted boxes to ground truth, with the error type of each incorrect prediction."""

from dataclasses import dataclass, fields, replace

import numpy as np
from pycocotools import mask as coco_mask

from cucssod.data.dataset import Annotations, Dataset

MATCH_IOU, MIN_OVERLAP_IOU = 0.5, 0.1


@dataclass(frozen=True)
class LabelCounts:
    correct: float  # the highest-scoring prediction on an object of its class
    wrong_class: float  # on an object of another class
    poor_box: float  # overlaps an object of its class, but is poorly localised or a duplicate
    background: float  # any other prediction
    missed: float  # objects with no correct prediction

    @property
    def precision(self) -> float:
        return self.correct / (self.correct + self.wrong_class + self.poor_box + self.background or 1)

    @property
    def recall(self) -> float:
        return self.correct / (self.correct + self.missed or 1)


CORRECT, WRONG_CLASS, POOR_BOX, BACKGROUND, MISSED = range(len(fields(LabelCounts)))
ON_CROWD = -1  # on a crowd region of its class, and excluded from all counts


@dataclass(frozen=True)
class MatchResult:
    """The outcomes of P predictions against T ground-truth boxes.

    An outcome depends only on higher-scoring predictions, so it is valid under any score threshold.
    """

    ground_truth: Annotations
    predictions: Annotations
    outcome: np.ndarray  # [P] CORRECT to BACKGROUND, or ON_CROWD
    target_index: np.ndarray  # [P] the matched ground-truth box, or -1
    iou: np.ndarray  # [P] with the matched ground-truth box

    @property
    def is_missed(self) -> np.ndarray:
        """Whether each ground-truth box [T] is an object without a correct prediction."""
        return self._mask_unmatched_targets(self.outcome == CORRECT)

    def _mask_unmatched_targets(self, selected: np.ndarray) -> np.ndarray:
        """Return a mask [T] of the non-crowd boxes that none of the `selected` [P] predictions matches."""
        return ~self.ground_truth.crowd & ~np.isin(np.arange(len(self.ground_truth)), self.target_index[selected])

    def where(self, keep: np.ndarray) -> MatchResult:
        """Return the result for the predictions that the mask `keep` [P] selects."""
        if keep.all():
            return self
        return MatchResult(
            self.ground_truth, self.predictions[keep], self.outcome[keep], self.target_index[keep], self.iou[keep]
        )

    def count_by_class(self, class_count: int) -> np.ndarray:
        """Return the outcome counts [class_count, 5], in the field order of LabelCounts."""
        counts, is_counted = np.zeros((class_count, len(fields(LabelCounts))), np.int64), self.outcome != ON_CROWD
        np.add.at(counts, (self.predictions.label[is_counted], self.outcome[is_counted]), 1)
        counts[:, MISSED] = np.bincount(self.ground_truth.label[self.is_missed], minlength=class_count)
        return counts

    def count_outcomes(self) -> LabelCounts:
        """Return the outcome counts, summed over all classes."""
        counts = np.bincount(self.outcome[self.outcome != ON_CROWD], minlength=MISSED).tolist()
        return LabelCounts(*counts, int(self.is_missed.sum()))  # type: ignore[call-arg]

    def list_confusion_pairs(self, class_count: int) -> np.ndarray:
        """Return the true and the predicted label [2, K] of each detection and each undetected object.

        The label `class_count` means "nothing". A matrix of counts would grow with the square of `class_count`.
        """
        on_object, is_counted = np.isin(self.outcome, (CORRECT, WRONG_CLASS)), self.outcome != ON_CROWD
        true_labels = np.append(self.ground_truth.label, class_count)[np.where(on_object, self.target_index, -1)]
        undetected = self.ground_truth.label[self._mask_unmatched_targets(on_object)]
        detected_pairs = np.stack([true_labels[is_counted], self.predictions.label[is_counted]])
        return np.hstack([detected_pairs, np.stack([undetected, np.full_like(undetected, class_count)])])


def match_image_predictions(ground_truth: Annotations, predictions: Annotations) -> MatchResult:
    """Match the `predictions` of one image to `ground_truth` greedily, in descending score order."""
    outcomes, target_indices = np.full(len(predictions), BACKGROUND), np.full(len(predictions), -1)
    is_crowd, is_available = ground_truth.crowd, ~ground_truth.crowd
    same_class = predictions.label[:, None] == ground_truth.label
    ious = np.reshape(coco_mask.iou(predictions.xywh, ground_truth.xywh, is_crowd.tolist()), same_class.shape)
    has_overlap = np.count_nonzero(ious >= np.where(same_class, MIN_OVERLAP_IOU, MATCH_IOU), axis=1) > 0
    order = np.argsort(-predictions.score, kind="stable")
    for index in order[has_overlap[order]]:  # the other predictions remain BACKGROUND
        iou = ious[index]
        is_match = iou >= MATCH_IOU
        is_class_match = is_match & same_class[index]
        for outcome, is_candidate in (
            (CORRECT, is_class_match & is_available),
            (ON_CROWD, is_class_match & is_crowd),
            (WRONG_CLASS, is_match & ~is_class_match.any()),
            (POOR_BOX, same_class[index] & (iou >= MIN_OVERLAP_IOU)),
        ):
            if is_candidate.any():
                outcomes[index], target_indices[index] = outcome, np.argmax(iou * is_candidate)
                is_available[target_indices[index]] &= outcome != CORRECT
                break
    matched_ious = np.pad(ious, ((0, 0), (0, 1)))[np.arange(len(predictions)), target_indices]
    return MatchResult(ground_truth, predictions, outcomes, target_indices, matched_ious)


def match_predictions(ground_truth: Dataset, predictions: Annotations) -> MatchResult:
    """Match `predictions`, which index images and classes as `ground_truth` does.

    The result has both sets of boxes sorted by image.
    """
    predicted_dataset, columns = replace(ground_truth, boxes=predictions), []
    for image_index, offset in enumerate(ground_truth.image_counts.cumsum() - ground_truth.image_counts):
        matches = match_image_predictions(
            ground_truth.get_image_boxes(image_index), predicted_dataset.get_image_boxes(image_index)
        )
        target_index = np.where(matches.target_index < 0, -1, matches.target_index + offset)
        columns.append((matches.outcome, target_index, matches.iou))
    outcome, target_index, iou = map(np.concatenate, zip(*columns, strict=True))
    return MatchResult(ground_truth.boxes.sort_by_image(), predictions.sort_by_image(), outcome, target_index, iou)
