"""Filtering a teacher's detections into pseudo-labels. B counts the images, and K the boxes per image."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from cucssod.data.dataset import Dataset
from cucssod.methods.pseudo_label_metrics import MAX_LOGGED_CLASSES
from cucssod.structures import Detections

Loss = Literal["class", "rpn", "box"]
LOSSES: tuple[Loss, ...] = ("class", "rpn", "box")


@dataclass(frozen=True)
class Candidates(Detections):
    """The teacher's detections before any filter."""

    jitter: Tensor  # [B, K] box uncertainty
    uncertainty: Tensor  # [B, K] class uncertainty; 0 unless the method measures it


class Filter(NamedTuple):
    """The candidates that one criterion accepts."""

    name: str
    keep: Tensor  # [B, K]
    losses: tuple[Loss, ...] = LOSSES  # the losses from which the rejected candidates are excluded


@dataclass(frozen=True)
class PseudoLabelSet:
    """Pseudo-labels that were predicted and filtered before the stage that trains on them."""

    dataset: Dataset | None  # the unlabeled images that have a pseudo-box; without any, the stage is supervised
    loss_weight: float
    metrics: Mapping[str, float]  # logged at each step
    weight_by_certainty: bool = False  # whether a box's class weight is 1 - u


def count_per_image(mask: Tensor) -> Tensor:
    """Return the mean number of true values per image in mask [B, K]."""
    return mask.sum() / len(mask)


def apply_filters(
    candidates: Candidates, filters: Iterable[Filter], num_classes: int
) -> tuple[dict[Loss, Tensor], dict[str, Tensor]]:
    """Return the mask [B, K] of each loss, and metrics that count the boxes per image after each filter."""
    masks = dict.fromkeys(LOSSES, candidates.mask)
    metrics = {"top_score": candidates.scores.max(), "pseudo/candidates": count_per_image(candidates.mask)}
    for name, keep, losses in filters:
        masks |= {loss: masks[loss] & keep for loss in losses}
        metrics[f"pseudo/{name}"] = count_per_image(masks[losses[0]])
    if num_classes <= MAX_LOGGED_CLASSES:
        increments = masks["class"].flatten() / len(candidates.mask)
        counts = increments.new_zeros(num_classes).index_add_(0, candidates.labels.flatten(), increments)
        metrics |= {f"class/{label}": count for label, count in enumerate(counts)}
    return masks, metrics
