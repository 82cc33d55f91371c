"""A timm network that returns feature maps at given strides."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from cucssod.errors import InputError
from cucssod.models.attention import PlainAttention
from cucssod.models.freezing import find_upstream_parameters, fold_batch_norms
from cucssod.models.layers import Linear, get_compute_dtype
from cucssod.models.pretrained import create_network
from cucssod.models.settings import BackboneSettings
from cucssod.structures import SIZE_DIVISIBILITY, ImageBatch


class Backbone(nn.Module):
    mean: Tensor
    std: Tensor
    network: Any

    def __init__(self, settings: BackboneSettings, strides: Sequence[int] | None, weights: Path | None = None) -> None:
        """Build the network. With `strides=None`, it returns all feature maps of stride 4 or more."""
        super().__init__()
        self.network = create_network(settings, weights).eval()
        for name in ("mean", "std"):
            self.register_buffer(name, 255 * torch.tensor(self.network.pretrained_cfg[name]))
        reductions = self.network.feature_info.reduction()
        # Select the deepest map of the nearest stride. The FPN resizes it if the stride is not exact.
        deepest_first = range(len(reductions))[::-1]
        self.map_indices = [
            min(deepest_first, key=lambda i: abs(math.log(reductions[i] / stride))) for stride in strides or ()
        ]
        self.map_indices = self.map_indices or [index for index, stride in enumerate(reductions) if stride >= 4]
        self.strides = [reductions[index] for index in self.map_indices]
        self.channels = [self.network.feature_info.channels()[index] for index in self.map_indices]

        with torch.enable_grad():
            maps = self._run_dummy_input(settings.name)
            trainable = find_upstream_parameters(maps[index] for index in self.map_indices)
            if settings.pretrained:
                maps_with_strides = zip(maps, reductions, strict=True)
                trainable -= find_upstream_parameters(
                    feature_map for feature_map, stride in maps_with_strides if stride <= settings.frozen_stride
                )
                trainable -= find_upstream_parameters(maps[: settings.frozen_maps])
            norms = [module for module in self.network.modules() if isinstance(module, nn.BatchNorm2d)]
            all_frozen = settings.pretrained and settings.batch_norm == "frozen"
            self.frozen_norms = [norm for norm in norms if all_frozen or norm.weight not in trainable]
            if all_frozen and norms:
                fold_batch_norms(self.network, lambda: self._run_dummy_input(settings.name))
        trainable -= {parameter for norm in self.frozen_norms for parameter in norm.parameters()}
        for parameter in self.network.parameters():
            parameter.requires_grad_(parameter in trainable)
        for module in self.network.modules():
            if type(module) is nn.Linear:  # cache the dtype casts of a transformer's weights
                module.__class__ = Linear
        self.has_attention = any(hasattr(module, "fused_attn") for module in self.network.modules())

    def _run_dummy_input(self, name: str) -> list[Tensor]:
        try:
            return self.network(torch.zeros(1, 3, 2 * SIZE_DIVISIBILITY, 3 * SIZE_DIVISIBILITY))
        except (AssertionError, RuntimeError) as error:
            raise InputError(
                f"model.backbone.name: {name} requires a fixed input size ({error}). Choose another model."
            ) from None

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for norm in self.frozen_norms:
            norm.eval()
        return self

    def preprocess_images(self, images: ImageBatch) -> Tensor:
        """Return the normalized pixels [B, 3, H, W], channels last. The padding is 0, which is the mean color."""
        (height, width), device = images.pixels.shape[2:], images.pixels.device
        # Each pixel row is one vector, because arithmetic over a last dimension of 3 would not vectorize.
        rows = images.pixels.permute(0, 2, 3, 1).flatten(2)  # [B, H, W * 3]
        scale, shift = (1 / self.std).repeat(width), (-self.mean / self.std).repeat(width)
        is_valid_column = torch.arange(3 * width, device=device) < 3 * images.sizes[:, :1]
        is_valid_row = torch.arange(height, device=device) < images.sizes[:, 1:]
        batch = (shift * is_valid_column)[:, None] * is_valid_row[..., None].to(shift.dtype)
        return batch.addcmul_(rows, scale).to(get_compute_dtype(self.mean)).unflatten(2, (width, 3)).permute(0, 3, 1, 2)

    def forward(self, batch: Tensor) -> list[Tensor]:
        is_fused_kernel_slow = self.has_attention and batch.is_cpu and get_compute_dtype(batch) == torch.bfloat16
        with PlainAttention() if is_fused_kernel_slow else nullcontext():
            maps = self.network(batch)
        channels_last = getattr(self.network, "output_fmt", None) == "NHWC"
        return [maps[index].permute(0, 3, 1, 2) if channels_last else maps[index] for index in self.map_indices]
