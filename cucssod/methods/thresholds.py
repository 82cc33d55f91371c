"""Per-class score thresholds that match the labeled class distribution, after LabelMatch (Chen et al., 2022).

With one fixed threshold, the easy classes dominate the pseudo-labels, and the student reinforces that bias.
"""

import numpy as np
import torch
from torch import Tensor, nn

from cucssod.data.dataset import Dataset
from cucssod.structures import Detections

BINS, MAX_LOGIT = 256, 12  # bins are uniform in the logit, since most scores are just below 1
MIN_WINDOW_IMAGES, MIN_WINDOW_BOXES = 400, 10  # the boxes are those of a class of median frequency


def estimate_class_counts(counts: np.ndarray) -> np.ndarray:
    """Return the expected box counts [C] in another sample of as many images, given the observed counts [C].

    A count of n has a standard error of about sqrt(n). Counts shrink toward their mean by the fraction of their
    variance that this noise explains.
    """
    if not len(nonzero_counts := counts[counts > 0]):
        return counts
    shrinkage = min(1, nonzero_counts.mean() / max(nonzero_counts.var(), 1e-9))
    return np.where(counts > 0, shrinkage * nonzero_counts.mean() + (1 - shrinkage) * counts, 0)


class ClassThresholds(nn.Module):
    """Thresholds at which each class has `quota_fraction` times its labeled number of boxes per image."""

    quota: Tensor  # [C] boxes per image
    counts: Tensor  # [C, BINS] score histogram of the candidates, with exponential decay
    images: Tensor  # [] the number of images in the histogram, with the same decay

    def __init__(self, num_classes: int, quota_fraction: float) -> None:
        super().__init__()
        self.quota_fraction = quota_fraction
        self.register_buffer("quota", torch.zeros(num_classes))
        self.register_buffer("counts", torch.zeros(num_classes, BINS))
        self.register_buffer("images", torch.zeros(()))

    def set_class_prior(self, labeled: Dataset) -> None:
        class_counts = np.bincount(labeled.boxes.label, minlength=len(self.quota))
        boxes_per_image = estimate_class_counts(class_counts) / len(labeled)
        self.quota.copy_(torch.from_numpy(self.quota_fraction * boxes_per_image).float())
        median_frequency = max(float(np.median(boxes_per_image)), 1 / len(labeled))
        self.window_size = max(MIN_WINDOW_IMAGES, MIN_WINDOW_BOXES / median_frequency)

    def update_histogram(self, detections: Detections) -> None:
        decay = (1 - 1 / self.window_size) ** len(detections.mask)
        normalized_logits = (detections.scores.logit().nan_to_num().clamp(-MAX_LOGIT, MAX_LOGIT) / MAX_LOGIT + 1) / 2
        bins = detections.labels * BINS + (normalized_logits * BINS).long().clamp(max=BINS - 1)
        self.counts.mul_(decay).view(-1).index_add_(0, bins.flatten(), detections.mask.flatten().float())
        self.images.mul_(decay).add_(len(detections.mask))

    def compute_thresholds(self) -> Tensor:
        """Return the thresholds [C]. The bin that exceeds a quota is still accepted, so that no class is excluded."""
        counts_above = self.counts.sum(1, keepdim=True) - self.counts.cumsum(1)
        normalized_logits = (counts_above > (self.quota * self.images)[:, None] + 1e-3).sum(1) / BINS
        return ((2 * normalized_logits - 1) * MAX_LOGIT).sigmoid()
