"""Preparing a model for tracing with torch.export."""

import copy
import sys
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from timm.layers import PatchEmbed
from torch import Tensor, nn

from cucssod.models.decoders import resize_bilinear
from cucssod.models.layers import Conv, Linear
from cucssod.models.segmenter import Segmenter


class BatchedExportModule(nn.Module):
    """A detector's export module for B images. Its outputs have fixed shapes, and K rows per image.

    It takes the normalized, padded pixels [B, 3, H, W] and the unpadded widths and heights [B, 2]. It returns xyxy
    [B, K, 4], scores [B, K] and labels [B, K] by descending score. The rows that are padding have the score 0.
    """

    max_top_k = sys.maxsize  # a runtime may limit the k of `topk`


class PerImageLoop(BatchedExportModule):
    """Runs an export module that takes one image on each image of a batch, and pads its outputs to `limit` rows."""

    def __init__(self, module: nn.Module, limit: int) -> None:
        super().__init__()
        self.module, self.limit = module, limit

    def forward(self, batch: Tensor, sizes: Tensor) -> tuple[Tensor, ...]:
        def pad_rows(rows: Tensor) -> Tensor:
            padded = F.pad(rows, (0, 0) * (rows.ndim - 1) + (0, self.limit))
            return padded.index_select(0, torch.arange(self.limit))

        outputs = [map(pad_rows, self.module(batch[index, None], sizes[index, None])) for index in range(len(sizes))]
        return tuple(map(torch.stack, zip(*outputs, strict=True)))


class ExportableSegmenter(nn.Module):
    def __init__(self, segmenter: Segmenter) -> None:
        super().__init__()
        self.segmenter = copy_with_plain_layers(segmenter)

    def forward(self, batch: Tensor) -> Tensor:
        """Return the probabilities [B, C, H, W] for a normalized, padded batch [B, 3, H, W]."""
        return resize_bilinear(self.segmenter.head(self.segmenter.encode_normalized(batch)), batch.shape[2:]).softmax(1)


def copy_with_plain_layers[ModelT: nn.Module](model: ModelT) -> ModelT:
    """Return a copy with batch norm folded into the weights, and without the caches that a trace cannot follow."""
    plain_model = copy.deepcopy(model).to(memory_format=torch.contiguous_format)
    for layer in plain_model.modules():
        if isinstance(layer, Conv | Linear):
            weight, bias = layer.prepare_weights(torch.float32)
            layer.weight, layer.bias = nn.Parameter(weight), None if bias is None else nn.Parameter(bias)
            layer.__class__ = nn.Conv2d if isinstance(layer, Conv) else nn.Linear  # type: ignore[assignment]
        elif isinstance(layer, PatchEmbed) and layer.dynamic_img_pad:
            layer.dynamic_feat_size = partial(_count_patches, layer.patch_size)  # type: ignore[assignment,method-assign]
    return plain_model.eval().requires_grad_(False)


def _count_patches(patch_size: Sequence[int], image_size: Sequence[int]) -> tuple[int, ...]:
    """Return the patches per side, in integer arithmetic. timm's ceil(168 / 14) in floats is 13 in OpenVINO."""
    return tuple((side + patch - 1) // patch for side, patch in zip(image_size, patch_size, strict=True))
