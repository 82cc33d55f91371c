import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch.testing import assert_close

from cucssod.methods.label_refinement import (
    MAX_ALIGNMENT_FACTOR,
    PROBE_WEIGHT,
    PROBE_WEIGHT_DECAY,
    BoxFeatures,
    compute_distribution_alignment,
    ensemble_probabilities,
    fit_label_refiner,
    fit_linear_probe,
)

NUM_CLASSES = 3
NO_BOXES = BoxFeatures(torch.empty(0, NUM_CLASSES + 1), torch.empty(0, 0))


def sample_predictions(count, bias=(0, 0, 0, 0)):
    """Return true labels, including background, and noisy teacher probabilities with independently noisy features."""
    labels = torch.arange(count) % (NUM_CLASSES + 1)
    one_hot_labels = F.one_hot(labels).float()
    teacher = (2 * one_hot_labels + torch.randn_like(one_hot_labels) + torch.tensor(bias)).softmax(1)
    return labels, BoxFeatures(teacher, F.pad(2.5 * one_hot_labels, (0, 12)) + torch.randn(count, 16))


def sample_labeled_boxes(count):
    labels, boxes = sample_predictions(count)
    return BoxFeatures(F.one_hot(labels).float(), boxes.features)


def compute_accuracy(probabilities, labels):
    return (probabilities.argmax(1) == labels).float().mean().item()


def test_linear_probe_equals_scikit_learn(monkeypatch):
    monkeypatch.setattr("cucssod.methods.label_refinement.PROBE_ITERATIONS", 300)
    (targets, inputs), weights = sample_labeled_boxes(200), torch.rand(200) + 0.5
    inputs = F.normalize(inputs)
    reference = LogisticRegression(alpha=2 * PROBE_WEIGHT_DECAY, tol=1e-8, max_iter=1000)
    expected = reference.fit(inputs.numpy(), targets.argmax(1).numpy(), weights.numpy()).predict_proba(inputs.numpy())
    assert_close(fit_linear_probe(inputs, targets, weights)(inputs), torch.tensor(expected).float(), atol=5e-3, rtol=0)


def test_ensemble_is_geometric_mean_and_uses_teacher_for_unknown_classes():
    teacher, probe = torch.tensor([[0.2, 0.5, 0.3]]), torch.tensor([[0.6, 0.0, 0.4]])
    expected = teacher ** (1 - PROBE_WEIGHT) * torch.tensor([[0.3, 0.5, 0.2]]) ** PROBE_WEIGHT
    assert_close(ensemble_probabilities(teacher, probe, torch.tensor([True, False, True])), expected / expected.sum())


def test_refined_labels_are_more_accurate_than_teacher():
    labels, unlabeled = sample_predictions(2000)
    refined = fit_label_refiner(sample_labeled_boxes(40), unlabeled, torch.ones(NUM_CLASSES))(unlabeled)
    assert compute_accuracy(refined, labels) > compute_accuracy(unlabeled.probabilities, labels) + 0.08


def test_alignment_recovers_underpredicted_class_without_encoder():
    labels, unlabeled = sample_predictions(2000, bias=(0, 0, -2, 0))
    refined = fit_label_refiner(NO_BOXES, unlabeled, torch.ones(NUM_CLASSES))(unlabeled)
    before, after = (compute_accuracy(p[labels == 2], 2) for p in (unlabeled.probabilities, refined))
    assert before < 0.4 < 0.7 < after


def test_alignment_preserves_confident_labels_if_a_class_is_absent():
    confident = (4 * F.one_hot(torch.arange(400) % 2, NUM_CLASSES + 1).float()).softmax(1)
    factors = compute_distribution_alignment(confident, torch.ones(NUM_CLASSES))
    assert (
        factors[2] == pytest.approx(MAX_ALIGNMENT_FACTOR, rel=0.1)
        and compute_accuracy(confident * factors, torch.arange(400) % 2) == 1
    )


def test_alignment_factors_stay_near_one_with_few_boxes():
    assert (
        compute_distribution_alignment(torch.tensor([[0.7, 0.2, 0.05, 0.05]]), torch.ones(NUM_CLASSES))
        .log()
        .abs()
        .max()
        < 0.15
    )


def test_single_class_and_empty_predictions_are_unchanged():
    assert compute_distribution_alignment(torch.rand(50, 2).softmax(1), torch.tensor([7.0])).tolist() == [1, 1]
    assert fit_label_refiner(sample_labeled_boxes(8), NO_BOXES, torch.ones(NUM_CLASSES))(NO_BOXES).shape == (
        0,
        NUM_CLASSES + 1,
    )
