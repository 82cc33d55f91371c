"""The post-refinement classifier (PRC), which classifies the image crop of each box. Class C is background."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import roi_align

from cucssod.models.backbone import Backbone
from cucssod.models.refiner_settings import RefinerSettings
from cucssod.models.settings import BackboneSettings
from cucssod.ops.boxes import Boxes, clip_boxes, get_box_sizes
from cucssod.ops.transfer import copy_to_device

CONTEXT_MARGIN = 0.08  # the fraction of a box's side that is added at each edge
GRID_SIZE = 2  # the features are pooled to this many cells per side


def extract_box_crops(images: Sequence[Tensor], boxes: Boxes, size: tuple[int, int]) -> Tensor:
    """Return the crops [N, 3, height, width] uint8 of the valid `boxes` in `images`, each [3, h, w], in image order."""
    margin = CONTEXT_MARGIN * get_box_sizes(boxes.xyxy)
    expanded = boxes.xyxy + torch.cat([-margin, margin], -1)
    expanded = clip_boxes(
        expanded, copy_to_device([image.shape[:0:-1] for image in images], expanded.device, expanded.dtype)
    )
    crops = [
        roi_align(image[None].float(), [xyxy[mask]], size[::-1], aligned=True)
        for image, xyxy, mask in zip(images, expanded, boxes.mask, strict=True)
    ]
    return torch.cat(crops).float().round_().to(torch.uint8)


def normalize_crops(pixels: Tensor) -> Tensor:
    """Map `pixels` from [0, 255] to the generator's range [-1, 1]."""
    return (pixels / 127.5 - 1).contiguous(memory_format=torch.channels_last)


class Refiner(nn.Module):
    def __init__(self, settings: RefinerSettings, backbone: BackboneSettings, num_classes: int) -> None:
        super().__init__()
        self.settings = settings
        self.backbone = Backbone(backbone, [16])
        in_features = self.backbone.channels[0] * GRID_SIZE**2
        self.layer = nn.Sequential(nn.LayerNorm(in_features), nn.Linear(in_features, settings.width), nn.ReLU())
        self.classifier = nn.Linear(settings.width, num_classes + 1)
        self.to(memory_format=torch.channels_last)

    def compute_hidden(self, crops: Tensor) -> Tensor:
        """Return the hidden features [N, width] of `crops` [N, 3, h, w] with values in [-1, 1]."""
        mean, std = (values.view(3, 1, 1) for values in (self.backbone.mean, self.backbone.std))
        (features,) = self.backbone(((crops + 1) * 127.5 - mean) / std)
        return self.layer(F.adaptive_avg_pool2d(features, GRID_SIZE).flatten(1))

    def forward(self, crops: Tensor) -> Tensor:
        """Return the logits [N, C + 1] of `crops`."""
        return self.classifier(self.compute_hidden(crops)).float()

    @torch.no_grad()
    def score_boxes(self, images: Sequence[Tensor], boxes: Boxes) -> Tensor:
        """Return the probability [B, K] of each box's label."""
        scores = torch.zeros_like(boxes.mask, dtype=torch.float32)
        if len(crops := extract_box_crops(images, boxes, self.settings.crop)):
            probabilities = torch.cat([self(normalize_crops(chunk)).softmax(1) for chunk in crops.split(256)])
            scores[boxes.mask] = probabilities.gather(1, boxes.labels[boxes.mask][:, None])[:, 0]
        return scores
