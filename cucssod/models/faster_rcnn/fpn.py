"""The feature pyramid network (Lin et al., 2017)."""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from cucssod.models.encoder import Encoder
from cucssod.models.layers import Conv
from cucssod.models.settings import PyramidSettings


class FPN(nn.Module):
    def __init__(self, channels: Sequence[int], settings: PyramidSettings, encoder: Encoder | None = None) -> None:
        super().__init__()
        width = settings.width
        self.settings = settings
        self.strides = [*settings.strides, *([2 * settings.strides[-1]] if settings.extra_level else [])]
        self.laterals = nn.ModuleList(Conv(count, width, 1) for count in channels)
        self.norms = nn.ModuleList(
            nn.GroupNorm(math.gcd(width, 8), width) if settings.lateral_norm else nn.Identity() for _ in channels
        )
        self.outputs = nn.ModuleList(Conv(width, width, 3, padding=1) for _ in channels)
        self.encoder_laterals = nn.ModuleList(
            _build_encoder_lateral(encoder, stride, width) for stride in settings.strides if encoder
        )
        for conv in self.modules():
            if isinstance(conv, Conv) and conv.bias is not None:
                nn.init.xavier_uniform_(conv.weight)
                nn.init.zeros_(conv.bias)

    def forward(self, maps: Sequence[Tensor], height: int, width: int) -> list[Tensor]:
        """Return a level [B, C, H, W] per stride from the backbone's `maps` of images of `height` x `width`.

        With an encoder, its map follows the backbone's.
        """
        levels: list[Tensor] = []
        top_down = None
        for index in reversed(range(len(self.laterals))):
            size = (height // self.strides[index], width // self.strides[index])
            lateral = _resize_map(self.norms[index](self.laterals[index](maps[index])), size)
            if self.encoder_laterals:
                lateral = lateral + _resize_map(self.encoder_laterals[index](maps[-1]), size)
            top_down = lateral if top_down is None else lateral + F.interpolate(top_down, size)
            levels.insert(0, self.outputs[index](top_down))
        return [*levels, levels[-1][:, :, ::2, ::2]] if self.settings.extra_level else levels


def _build_encoder_lateral(encoder: Encoder, stride: int, width: int) -> nn.Module:
    """Project the encoder's tokens to a level. For a finer level, each token gives 2 x 2 different cells."""
    factor = 2 if stride < encoder.stride else 1
    projection = Conv(encoder.channel_count, width * factor**2, 1)
    return nn.Sequential(projection, nn.PixelShuffle(factor), nn.GroupNorm(math.gcd(width, 8), width))


def _resize_map(feature_map: Tensor, size: tuple[int, int]) -> Tensor:
    return feature_map if feature_map.shape[2:] == size else F.interpolate(feature_map, size, mode="bilinear")
