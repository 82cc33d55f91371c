"""Evaluation of uncertainty measures against ground truth, and detection of probable label errors."""

from dataclasses import dataclass
from itertools import zip_longest
from statistics import NormalDist

import numpy as np

from cucssod.metrics.label_quality import BACKGROUND, CORRECT, ON_CROWD, POOR_BOX, WRONG_CLASS, MatchResult

CONFIDENT_SCORE = 0.5
RELIABILITY_BIN_COUNT = 10
CONFIDENCE_LEVEL = 0.8  # the probability that a calibrated threshold reaches its precision on new images
SEPARATE_OBJECT_IOU, MISPLACED_BOX_IOU = 0.3, 0.6
MIN_AGREEMENT = 0.5  # below this F1 score, the model and the labels disagree more often than they agree


def compute_ranks(values: np.ndarray) -> np.ndarray:
    """Return the ranks of `values`, normalised to the range 0 to 1. Ties get their mean rank."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[inverse] / max(1, len(values))


def compute_auroc(uncertainty: np.ndarray, is_wrong: np.ndarray) -> float | None:
    """Return the probability that a wrong box is more uncertain than a correct one, or None unless both occur."""
    if is_wrong.all() or not is_wrong.any():
        return None
    ranks = compute_ranks(uncertainty)
    return float(0.5 + ranks[is_wrong].mean() - ranks[~is_wrong].mean())


def compute_measure_aurocs(matches: MatchResult) -> dict[str, float | None]:
    """Return the AUROC of each uncertainty measure, on the predictions with a score above CONFIDENT_SCORE."""
    confident = matches.where((matches.predictions.score > CONFIDENT_SCORE) & (matches.outcome != ON_CROWD))
    predictions = confident.predictions
    measures = {"score": -predictions.score, "cuc": predictions.uncertainty, "jitter": predictions.box_uncertainty}
    measures["score_and_cuc"] = compute_ranks(measures["score"]) + compute_ranks(measures["cuc"])
    return {name: compute_auroc(values, confident.outcome != CORRECT) for name, values in measures.items()}


@dataclass(frozen=True)
class ScoreBin:
    score: float  # the mean score of the boxes in the bin
    precision: float
    boxes: int


def compute_reliability_bins(matches: MatchResult) -> list[ScoreBin]:
    """Return the non-empty bins of a reliability diagram."""
    is_counted = matches.outcome != ON_CROWD
    scores, is_correct = matches.predictions.score[is_counted], matches.outcome[is_counted] == CORRECT
    bin_indices = (scores * RELIABILITY_BIN_COUNT).astype(int).clip(max=RELIABILITY_BIN_COUNT - 1)
    masks = (bin_indices == index for index in np.unique(bin_indices))
    return [ScoreBin(float(scores[mask].mean()), float(is_correct[mask].mean()), int(mask.sum())) for mask in masks]


def compute_best_f1(matches: MatchResult) -> float:
    """Return the F1 score of the predictions at the score threshold that maximizes it."""
    is_counted = matches.outcome != ON_CROWD
    scores, is_correct = matches.predictions.score[is_counted], matches.outcome[is_counted] == CORRECT
    order, label_count = np.argsort(-scores), np.count_nonzero(~matches.ground_truth.crowd)
    f1_scores = 2 * is_correct[order].cumsum() / (np.arange(1, len(order) + 1) + label_count)
    return float(f1_scores[np.diff(scores[order], append=-1) < 0].max(initial=0))


def calibrate_score_threshold(matches: MatchResult, min_precision: float) -> float | None:
    """Return the lowest score threshold at which the Wilson lower bound of precision reaches `min_precision`, or None.

    A threshold chosen by the observed precision would miss `min_precision` on new images half of the time.
    """
    counted = matches.where(matches.outcome != ON_CROWD)
    order = np.argsort(-counted.predictions.score, kind="stable")
    scores, counts = counted.predictions.score[order], np.arange(1, len(order) + 1)
    precision, z = (counted.outcome[order] == CORRECT).cumsum() / counts, NormalDist().inv_cdf(CONFIDENCE_LEVEL)
    margin = z * np.sqrt(precision * (1 - precision) / counts + z**2 / (4 * counts**2))
    lower_bound = (precision + z**2 / (2 * counts) - margin) / (1 + z**2 / counts)
    candidates = np.flatnonzero((lower_bound >= min_precision) & (np.diff(scores, append=-1) < 0))
    return float(np.nextafter(np.float32(scores[candidates[-1]]), np.float32(0))) if len(candidates) else None


@dataclass(frozen=True)
class LabelErrorCandidate:
    """A ground-truth label that the model contradicts, or one that is probably missing."""

    cause: str
    prediction_index: int  # into the predictions of the MatchResult, or -1
    target_index: int  # into its ground truth, or -1
    likelihood: float  # from 0 to 1; a ranking score, not a probability


def find_label_errors(matches: MatchResult) -> list[LabelErrorCandidate]:
    """Return at most one candidate per label. The causes are interleaved, each in descending order of likelihood."""
    scores, ground_truth = matches.predictions.score, matches.ground_truth
    outcome, target_index, iou = matches.outcome, matches.target_index, matches.iou
    target_support = np.zeros(len(ground_truth) + 1)  # per target: the score of the correct prediction on it
    target_support[target_index[outcome == CORRECT]] = scores[outcome == CORRECT]
    support = target_support[target_index]
    # A prediction that barely overlaps an already detected target of its class is a separate object.
    is_unlabeled = (outcome == BACKGROUND) | ((outcome == POOR_BOX) & (iou < SEPARATE_OBJECT_IOU) & (support > 0))
    is_misplaced = (iou < MISPLACED_BOX_IOU) & ((outcome == CORRECT) | ((outcome == POOR_BOX) & (support == 0)))
    likelihoods = {
        "missing label": scores * is_unlabeled,
        "wrong class": (scores - support) * (outcome == WRONG_CLASS),
        "misplaced box": scores * (1 - iou / 2) * is_misplaced,
    }
    candidates = [
        LabelErrorCandidate(
            cause, index, -1 if cause == "missing label" else int(target_index[index]), float(likelihood[index])
        )
        for cause, likelihood in likelihoods.items()
        for index in np.flatnonzero(likelihood > CONFIDENT_SCORE / 2).tolist()
    ]
    # The higher the recall of a class, the more likely it is that an unmatched label of that class is an error.
    unmatched = np.setdiff1d(np.flatnonzero(~ground_truth.crowd), target_index)
    counts = np.bincount(ground_truth.label)
    recall = 1 - np.bincount(ground_truth.label[unmatched], minlength=len(counts)) / counts.clip(min=1)
    candidates += [
        LabelErrorCandidate("no object", -1, index, CONFIDENT_SCORE * float(recall[ground_truth.label[index]]))
        for index in unmatched.tolist()
    ]
    best_by_target: dict[object, LabelErrorCandidate] = {}
    for candidate in sorted(candidates, key=lambda candidate: -candidate.likelihood):
        best_by_target.setdefault(candidate.target_index if candidate.target_index >= 0 else candidate, candidate)
    # Likelihoods are comparable only within a cause, so the causes are interleaved.
    by_cause: dict[str, list[LabelErrorCandidate]] = {}
    for candidate in best_by_target.values():
        by_cause.setdefault(candidate.cause, []).append(candidate)
    return [candidate for group in zip_longest(*by_cause.values()) for candidate in group if candidate]


@dataclass(frozen=True)
class UncertaintyAssessment:
    matches: MatchResult
    auroc: dict[str, float | None]
    reliability: list[ScoreBin]
    label_errors: list[LabelErrorCandidate]
    agreement: float  # see `compute_best_f1`

    @property
    def is_model_weak(self) -> bool:
        """Whether most of `label_errors` are probably errors of the model."""
        return self.agreement < MIN_AGREEMENT


def assess_uncertainty(matches: MatchResult) -> UncertaintyAssessment:
    aurocs, reliability = compute_measure_aurocs(matches), compute_reliability_bins(matches)
    return UncertaintyAssessment(matches, aurocs, reliability, find_label_errors(matches), compute_best_f1(matches))
