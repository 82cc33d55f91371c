from pathlib import Path

import numpy as np
import pytest
import torch

from cucssod.data.dataset import Annotations, Dataset
from cucssod.methods.thresholds import ClassThresholds, estimate_class_counts
from cucssod.structures import Detections


def test_thresholds_meet_class_quotas_and_track_score_drift():
    labels = [0] * 2000 + [1] * 500 + [2] * 4000  # in a thousand images
    boxes = Annotations.from_columns([0] * 6500, labels, np.ones((6500, 4)))
    thresholds = ClassThresholds(3, quota_fraction=0.5)
    thresholds.set_class_prior(Dataset(Path(), [], list(range(1000)), [], np.ones((1000, 2)), boxes, []))

    def update_thresholds(min_score):
        """Each image has four candidates of class 0, one of class 1 and one of class 2, with uniform scores."""
        labels = torch.tensor([0, 0, 0, 0, 1, 2, 2]).expand(8, -1)
        for _ in range(300):
            scores = min_score + (1 - min_score) * torch.rand(8, 7)
            thresholds.update_histogram(Detections(None, labels, torch.arange(7).expand(8, -1) < 6, scores, None))
        return thresholds.compute_thresholds().tolist()

    # Classes 0 and 1 pass their best quarter. Class 2 has fewer candidates than its quota.
    assert update_thresholds(0.2) == pytest.approx([0.8, 0.8, 0], abs=0.04)
    assert update_thresholds(0.6) == pytest.approx([0.9, 0.9, 0], abs=0.03)


@pytest.mark.parametrize("true_counts", [np.full(20, 4.0), np.geomspace(2, 12, 20), np.geomspace(3, 300, 20)])
def test_estimated_class_counts_have_lower_error_than_sample_counts(true_counts):
    samples = np.random.default_rng(0).poisson(true_counts, (300, 20))
    errors = [np.square(counts - true_counts).mean() for counts in (samples, list(map(estimate_class_counts, samples)))]
    assert errors[1] < errors[0] * (0.5 if np.ptp(true_counts) == 0 else 1.01)
    assert estimate_class_counts(np.array([0, 3, 5])).tolist() == [0, 4, 4]
