"""RoI features from a frozen self-supervised network, whose errors are independent of a detector's."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import roi_align

from cucssod.models.backbone import Backbone
from cucssod.models.settings import BackboneSettings
from cucssod.ops.boxes import Boxes
from cucssod.structures import ImageBatch

GRID_SIZE = 3  # RoIAlign bins per side; a box's features are their mean and the center bin


class BoxEncoder(nn.Module):
    def __init__(self, name: str, weights: Path | None) -> None:
        super().__init__()
        self.backbone = Backbone(BackboneSettings(name=name), [16], weights).eval().requires_grad_(False)
        self.stride = self.backbone.strides[0]

    def forward(self, images: list[Tensor], boxes: Boxes) -> Tensor:
        """Return the features [B, K, D] of `boxes` in `images`, each [3, h, w] uint8.

        The network runs once per image, which gave better results than once per crop.
        """
        batch = ImageBatch.from_images(images, size_divisibility=self.stride)
        (feature_map,) = self.backbone(self.backbone.preprocess_images(batch))
        # Normalize over the channels, because a transformer's maps precede its final norm.
        feature_map = F.layer_norm(feature_map.float().movedim(1, -1), feature_map.shape[1:2]).movedim(-1, 1)
        # [B * K, D / 2, 9]
        pooled = roi_align(feature_map, list(boxes.xyxy), GRID_SIZE, 1 / self.stride, aligned=True).flatten(2)
        return torch.cat([pooled.mean(2), pooled[:, :, GRID_SIZE**2 // 2]], 1).unflatten(0, boxes.mask.shape)
