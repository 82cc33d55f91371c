"""Affine warping of label masks, and pixel-adaptive mask refinement (PAMR)."""

import math
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

NEIGHBOR_OFFSETS = [(0, 0)] + [
    (y, x) for dilation in (1, 3, 6) for y, x in product((-dilation, 0, dilation), repeat=2) if y or x
]
CONTRAST_FRACTION = 0.2  # a neighbor that differs by this fraction of the local contrast has a weight of about 1 / e


def warp_mask(labels: Tensor, matrix: np.ndarray, size: tuple[int, int], fill_value: int) -> Tensor:
    """Warp `labels` [h, w] by the affine `matrix` [3, 3] to `size` (width, height), by nearest neighbor."""
    xs = torch.arange(size[0], device=labels.device) + 0.5
    ys = torch.arange(size[1], device=labels.device)[:, None] + 0.5
    # Without rotation or shear, each coordinate is a vector instead of a full map.
    inverse = np.linalg.inv(matrix)[:2].tolist()
    x, y = ((a * xs + b * ys if a and b else a * xs if a else b * ys).add(c).floor().long() for a, b, c in inverse)
    clamped_x, clamped_y = x.clamp(0, labels.shape[1] - 1), y.clamp(0, labels.shape[0] - 1)
    return labels[clamped_y, clamped_x].where((x == clamped_x) & (y == clamped_y), fill_value)


def apply_pamr(probabilities: Tensor, images: Tensor, iteration_count: int) -> Tensor:
    """Average `probabilities` [B, C, H, W] over neighboring pixels of similar color in `images` [B, 3, H, W].

    This aligns a head's blurred boundaries with the image's edges (PAMR; Araslanov and Roth, 2020).
    """
    size, radius = probabilities.shape[2:], max(map(max, NEIGHBOR_OFFSETS))
    height, width = half_size = [math.ceil(side / 2) for side in size]  # no head has a finer output

    def gather_neighbors(maps: Tensor) -> list[Tensor]:
        padded = F.pad(maps, [radius] * 4, mode="replicate")
        return [padded.narrow(2, radius + y, height).narrow(3, radius + x, width) for y, x in NEIGHBOR_OFFSETS]

    colors, refined = (
        F.interpolate(maps.float().contiguous(), half_size, mode="bilinear") for maps in (images, probabilities)
    )
    distances = torch.stack([(neighbor - colors).abs().mean(1, keepdim=True) for neighbor in gather_neighbors(colors)])
    weights = (-distances / (1 + CONTRAST_FRACTION * distances.mean(0))).softmax(0)  # [neighbors, B, 1, h, w]
    for _ in range(iteration_count):
        weighted_sum = torch.zeros_like(refined)
        for weight, neighbor in zip(weights, gather_neighbors(refined), strict=True):
            weighted_sum.addcmul_(weight, neighbor)
        refined = weighted_sum
    return F.interpolate(refined, size, mode="bilinear")
