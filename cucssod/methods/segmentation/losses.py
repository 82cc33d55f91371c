"""Losses on logits [B, C, H, W] and labels [B, H, W], of which some may be IGNORE."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from cucssod.data.masks import IGNORE
from cucssod.methods.settings.segmentation import LossSettings

DICE_EPSILON = 1e-5


def compute_labeled_losses(
    logits: Tensor, labels: Tensor, settings: LossSettings, weight: float = 1
) -> dict[str, Tensor]:
    """Return the terms of `settings.labeled`, whose sum is `weight` times their mean."""
    losses: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "cross-entropy": compute_cross_entropy,
        "dice": compute_dice_loss,
        "ohem": partial(compute_ohem_loss, settings=settings),
    }
    return {name: weight / len(settings.labeled) * losses[name](logits, labels) for name in settings.labeled}


def compute_ohem_loss(logits: Tensor, labels: Tensor, settings: LossSettings) -> Tensor:
    losses, is_labeled = F.cross_entropy(logits, labels, ignore_index=IGNORE, reduction="none"), labels != IGNORE
    probability = losses.detach().neg().exp()  # 1 where ignored, so with too few pixels all are kept
    hardest = probability.flatten().topk(min(settings.ohem_pixels, probability.numel()), largest=False, sorted=False)
    is_selected = is_labeled & (probability <= hardest.values.max().clamp(min=settings.ohem_probability))
    return (losses * is_selected).sum() / is_selected.sum().clamp(min=1)


def compute_cross_entropy(logits: Tensor, labels: Tensor, normalizer_mask: Tensor | None = None) -> Tensor:
    """Return the sum over the labeled pixels, divided by their count or by the count of `normalizer_mask`."""
    count = (labels != IGNORE if normalizer_mask is None else normalizer_mask).sum().clamp(min=1)
    return F.cross_entropy(logits, labels, ignore_index=IGNORE, reduction="sum") / count


def compute_dice_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the Dice loss with squared denominator terms, summed over the batch and averaged over the classes."""
    one_hot_labels = labels[:, None] == torch.arange(logits.shape[1], device=labels.device)[:, None, None]
    probabilities, dims = logits.softmax(1) * (labels != IGNORE)[:, None], (0, 2, 3)
    intersections = (probabilities * one_hot_labels).sum(dims)
    sizes = probabilities.square().sum(dims) + one_hot_labels.sum(dims)
    return 1 - ((2 * intersections + DICE_EPSILON) / (sizes + DICE_EPSILON)).mean()
