"""The region proposal network. A counts the anchors per cell, and S the sampled anchors per image."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cucssod.models.layers import Conv, Linear, apply_linear
from cucssod.models.settings import RpnSettings
from cucssod.ops.boxes import Boxes, PerImage, clip_boxes, decode_boxes, encode_boxes, gather_per_image, has_area
from cucssod.ops.matching import match_candidates, sample_matches
from cucssod.ops.nms import apply_grouped_nms
from cucssod.ops.pyramid import MultiScaleFeatures

NEGATIVE_IOU, POSITIVE_IOU, NMS_IOU = 0.3, 0.7, 0.7


@dataclass(frozen=True)
class RpnLosses(PerImage):
    """The loss sums and sample counts [B] per image, so that slices of a batch can be normalized separately."""

    objectness: Tensor
    box: Tensor
    samples: Tensor

    def compute_means(self) -> dict[str, Tensor]:
        samples = self.samples.sum()
        return {"rpn_objectness": self.objectness.sum() / samples, "rpn_box": self.box.sum() / samples}


def generate_level_anchors(shapes: Tensor, height: int, width: int, stride: int) -> tuple[Tensor, Tensor]:
    """Return a level's anchors [H * W * A, 4] of the `shapes` [A, 4], and the x and y [H * W, 2] of its cells."""
    ys, xs = (torch.arange(side, device=shapes.device) * stride for side in (height, width))
    x, y = torch.meshgrid(xs, ys, indexing="xy")
    cells = torch.stack([x, y, x, y], -1).view(-1, 4)
    return (cells[:, None] + shapes * stride).view(-1, 4), cells[:, :2]


def find_inside_anchors(cells: Tensor, sizes: Tensor, anchors_per_cell: int) -> Tensor:
    """Return whether the anchors [B, N * A] of `cells` [N, 2] lie on the images of `sizes` [B, 2]."""
    return ((cells[:, 0] < sizes[:, :1]) & (cells[:, 1] < sizes[:, 1:])).repeat_interleave(anchors_per_cell, dim=1)


@lru_cache(maxsize=8)
def _generate_pyramid_anchors(shapes: Tensor, version: int, level_shapes: Iterable[Sequence[int]]) -> list[Tensor]:
    """Concatenate the anchors and the cells of all levels. The `version` of `shapes` is part of the cache key."""
    levels = (generate_level_anchors(shapes, *level_shape) for level_shape in level_shapes)
    return [torch.cat(column) for column in zip(*levels, strict=True)]


class RPN(nn.Module):
    shapes: Tensor

    def __init__(self, channels: int, settings: RpnSettings) -> None:
        super().__init__()
        self.settings = settings
        sides = [
            (scale / ratio**0.5, scale * ratio**0.5)
            for ratio in settings.anchor_ratios
            for scale in settings.anchor_scales
        ]
        half_sizes = torch.tensor(sides) / 2
        self.register_buffer("shapes", torch.cat([-half_sizes, half_sizes], 1))  # [A, 4], in strides
        self.conv = Conv(channels, channels, 3, padding=1)
        self.objectness = Linear(channels, len(sides))
        self.deltas = Linear(channels, 4 * len(sides))
        for layer in (self.conv, self.objectness, self.deltas):
            assert layer.bias is not None
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.zeros_(layer.bias)

    def generate_anchors(self, features: MultiScaleFeatures) -> tuple[Tensor, Tensor]:
        """Return the anchors [N, 4] of all levels, and whether their cells lie on the image [B, N]."""
        anchors, cells = _generate_pyramid_anchors(self.shapes, self.shapes._version, features.level_shapes)
        return anchors, find_inside_anchors(cells, features.sizes, len(self.shapes))

    @torch.no_grad()
    def forward(
        self, features: MultiScaleFeatures, pre_nms_count: int, post_nms_count: int, *, training: bool = False
    ) -> Boxes:
        """Return `post_nms_count` proposals from `pre_nms_count` anchors per level. Their labels are their levels."""
        anchors, inside = self.generate_anchors(features)
        # The objectness and the deltas are one layer here, so that the hidden features are read once.
        layers = zip(self.objectness.get_prepared_weights(), self.deltas.get_prepared_weights(), strict=True)
        weight, bias = map(torch.cat, layers)  # type: ignore[arg-type]
        conv_weights = self.conv.get_prepared_weights()
        hidden = (self.conv._conv_forward(level, *conv_weights).relu_() for level in features.levels)
        outputs = torch.cat(
            [apply_linear(level.permute(0, 2, 3, 1), weight, bias).flatten(1, 2) for level in hidden], 1
        )
        logits, deltas = outputs.tensor_split([len(self.shapes)], 2)  # [B, cells, A] and [B, cells, A * 4]
        logits = logits.flatten(1).float().where(inside, -torch.inf)

        anchor_counts = [height * width * len(self.shapes) for height, width, _ in features.level_shapes]
        count, start, per_level = min(pre_nms_count, max(anchor_counts)), 0, []
        for level_logits in logits.split(anchor_counts, 1):
            padding = count - level_logits.shape[1]
            scores, index = (F.pad(level_logits, (0, padding), value=-torch.inf) if padding > 0 else level_logits).topk(
                count
            )
            per_level.append((scores, index + start))
            start += level_logits.shape[1]
        logits, index = (torch.cat(column, 1) for column in zip(*per_level, strict=True))
        index = index.clamp_(max=len(anchors) - 1)  # of the last level's padding

        deltas = gather_per_image(deltas.reshape(len(logits), -1, 4), index)
        xyxy = clip_boxes(decode_boxes(deltas, anchors[index]), features.sizes)
        logits = logits.where(has_area(xyxy), -torch.inf).unflatten(1, (-1, count))
        index, mask = apply_grouped_nms(
            xyxy.unflatten(1, (-1, count)), logits, NMS_IOU, post_nms_count, training=training
        )
        return Boxes(gather_per_image(xyxy, index), index // count, mask)

    def compute_losses(self, features: MultiScaleFeatures, targets: Boxes) -> RpnLosses:
        anchors, inside = self.generate_anchors(features)
        matches = match_candidates(anchors[None], targets, NEGATIVE_IOU, POSITIVE_IOU, self.settings.rescue_iou)
        index, mask = sample_matches(matches, inside, self.settings.samples, positive_fraction=0.5)
        positive = gather_per_image(matches.positive, index) & mask
        target_deltas = encode_boxes(
            gather_per_image(targets.xyxy, gather_per_image(matches.target, index)), anchors[index]
        )

        logits, deltas = self.predict_anchors(features, index)
        objectness = F.binary_cross_entropy_with_logits(logits, positive.float(), reduction="none")
        box = (deltas - target_deltas).abs().sum(-1)
        samples = positive.sum(1).clamp(min=1) + (mask & ~positive).sum(1).clamp(min=1)
        return RpnLosses(objectness.where(mask, 0).sum(1), box.where(positive, 0).sum(1), samples)

    def predict_anchors(self, features: MultiScaleFeatures, index: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits [B, S] and deltas [B, S, 4] of the anchors `index` [B, S].

        Only these have a loss, so the convolution runs again on their patches and needs no dense backward pass.
        """
        cells, shape = index // len(self.shapes), (index % len(self.shapes))[..., None]
        weight, bias = self.conv.get_prepared_weights()
        hidden = apply_linear(features.gather_patches(cells), weight.permute(0, 2, 3, 1).flatten(1), bias).relu()
        logits = self.objectness(hidden).gather(2, shape)[..., 0]
        deltas = self.deltas(hidden).gather(2, 4 * shape + torch.arange(4, device=index.device))
        return logits.float(), deltas.float()
