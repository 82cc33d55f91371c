"""Label refinement: a linear probe and distribution alignment for a teacher's probabilities. Class C is background.

The teacher is ensembled with a linear probe on a frozen encoder. Classes that the teacher under-predicts are then
scaled up to about their frequency in the labeled boxes. Otherwise the student would get no pseudo-labels of them.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

PROBE_WEIGHT = 0.45  # of the probe's log-probabilities in the ensemble
PROBE_WEIGHT_DECAY, PROBE_ITERATIONS = 0.05, 40
UNLABELED_WEIGHT = 2  # the maximum total weight of the unlabeled boxes in the second fit, relative to the labeled
ALIGNMENT_ITERATIONS = 30
PRIOR_OBJECT_COUNT = 5  # per class; with fewer objects, the class frequencies are mostly sampling noise
MAX_ALIGNMENT_FACTOR = 5  # on a class's odds; limits the error if the unlabeled class distribution differs


class BoxFeatures(NamedTuple):
    probabilities: Tensor  # [N, C + 1] one-hot for labelled boxes
    features: Tensor  # [N, D] from the encoder; D is 0 without an encoder


LabelRefiner = Callable[[BoxFeatures], Tensor]  # -> [N, C + 1]


def fit_label_refiner(labeled: BoxFeatures, unlabeled: BoxFeatures, class_counts: Tensor) -> LabelRefiner:
    """Fit the refinement. `unlabeled` is a sample of the teacher's boxes; class_counts [C] is the target prior."""

    def add_alignment(predict_probabilities: LabelRefiner) -> LabelRefiner:
        factors = compute_distribution_alignment(predict_probabilities(unlabeled), class_counts)
        return lambda boxes: F.normalize(predict_probabilities(boxes) * factors, p=1)

    if not (labeled.features.numel() and unlabeled.features.numel()):
        return add_alignment(lambda boxes: boxes.probabilities)
    std, mean = torch.std_mean(torch.cat([labeled.features, unlabeled.features]), 0)

    def standardize_features(boxes: BoxFeatures) -> Tensor:
        return F.normalize((boxes.features - mean) / (std + 1e-3))

    def fit_ensemble(inputs: Tensor, targets: Tensor, weights: Tensor) -> LabelRefiner:
        probe, is_known = fit_linear_probe(inputs, targets, weights), labeled.probabilities.sum(0) > 0

        def predict_probabilities(boxes: BoxFeatures) -> Tensor:
            if not boxes.features.numel():
                return boxes.probabilities
            return ensemble_probabilities(boxes.probabilities, probe(standardize_features(boxes)), is_known)

        return add_alignment(predict_probabilities)

    inputs, targets = standardize_features(labeled), labeled.probabilities
    weights = _compute_balancing_weights(targets)
    # Few boxes per class give poor decision boundaries, so the probe is refitted with the first fit's soft labels.
    soft_labels = _sharpen_probabilities(fit_ensemble(inputs, targets, weights)(unlabeled))
    unlabeled_scale = min(1, UNLABELED_WEIGHT * len(inputs) / len(soft_labels))
    unlabeled_weights = _compute_balancing_weights(soft_labels) * unlabeled_scale
    return fit_ensemble(
        torch.cat([inputs, standardize_features(unlabeled)]),
        torch.cat([targets, soft_labels]),
        torch.cat([weights, unlabeled_weights]),
    )


def fit_linear_probe(inputs: Tensor, targets: Tensor, weights: Tensor) -> Callable[[Tensor], Tensor]:
    """Fit a logistic regression of targets [N, C + 1] on inputs [N, D] with weights [N].

    Return a function from features to probabilities.
    """
    matrix = inputs.new_zeros(targets.shape[1], inputs.shape[1]).requires_grad_()
    bias = inputs.new_zeros(targets.shape[1]).requires_grad_()
    optimizer = torch.optim.LBFGS([matrix, bias], max_iter=PROBE_ITERATIONS, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        losses = F.cross_entropy(F.linear(inputs, matrix, bias), targets, reduction="none")
        total = (losses @ weights + PROBE_WEIGHT_DECAY * matrix.square().sum()) / weights.sum()
        total.backward()
        return total.detach()

    optimizer.step(compute_loss)
    return lambda features: F.linear(features, matrix.detach(), bias.detach()).softmax(1)


def ensemble_probabilities(teacher: Tensor, probe: Tensor, is_known: Tensor) -> Tensor:
    """Return the weighted geometric mean of two [N, C + 1]. The probe applies only to classes with `is_known`."""
    known_mass = (teacher * is_known).sum(1, keepdim=True)
    probe = (F.normalize(probe * is_known, p=1) * known_mass).where(is_known, teacher)
    return teacher.clamp(min=1e-6).log().lerp(probe.clamp(min=1e-6).log(), PROBE_WEIGHT).softmax(1)


def compute_distribution_alignment(probabilities: Tensor, class_counts: Tensor) -> Tensor:
    """Return factors [C + 1] on probabilities [N, C + 1] that align the class distribution with class_counts [C].

    Their mean logarithm is 0, so the teacher still determines the number of objects: the unlabeled images may have
    another object density.
    """
    target_distribution, log_factors = class_counts / class_counts.sum(), torch.zeros(len(class_counts))
    limit = torch.tensor(MAX_ALIGNMENT_FACTOR).log()
    for _ in range(ALIGNMENT_ITERATIONS):
        soft_counts = _sharpen_probabilities(probabilities * F.pad(log_factors, (0, 1)).exp())[:, :-1].sum(0) + 1e-6
        log_factors += (target_distribution * soft_counts.sum() / soft_counts).clamp(1 / 2, 2).log() / 2
        log_factors = (log_factors - log_factors @ target_distribution).clamp(-limit, limit)
    object_count = soft_counts.sum()
    return F.pad(log_factors * object_count / (object_count + PRIOR_OBJECT_COUNT * len(class_counts)), (0, 1)).exp()


def _sharpen_probabilities(probabilities: Tensor) -> Tensor:
    return F.normalize(probabilities.square(), p=1)


def _compute_balancing_weights(targets: Tensor) -> Tensor:
    """Return weights [N] with which each class's total weight is proportional to the square root of its frequency."""
    totals = targets.sum(0)
    return targets @ (totals.mean() / totals.clamp(min=1)).sqrt()
