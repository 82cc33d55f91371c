"""Segmentation heads. Each computes hidden features from a backbone's maps, and applies a linear `classifier`."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cucssod.models.layers import AtrousConv, Conv, convolve_upsampled


def resize_bilinear(maps: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(maps, size, mode="bilinear")


def _build_conv_block(in_channels: int, out_channels: int, rate: int = 0) -> nn.Sequential:
    """Build a convolution with batch norm and ReLU. It is 1 x 1 if `rate` is 0, else 3 x 3 with that dilation."""
    conv = AtrousConv(in_channels, out_channels, rate) if rate else Conv(in_channels, out_channels, 1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


class Decoder(nn.Module):
    classifier: nn.Module

    def compute_hidden(self, maps: Sequence[Tensor]) -> Tensor:
        """Return the classifier's input [B, D, h, w] for `maps`, each [B, channels, h, w], finest first."""
        raise NotImplementedError

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        return self.classifier(self.compute_hidden(maps))


class DeepLabV3Plus(Decoder):
    """The DeepLabv3+ decoder (Chen et al., 2018)."""

    def __init__(self, channels: Sequence[int], num_classes: int, width: int, rates: Sequence[int]) -> None:
        super().__init__()
        self.branches = nn.ModuleList(_build_conv_block(channels[-1], width, rate) for rate in (0, *rates))
        # No batch norm here, because with one image per process it would see a single value per channel.
        self.pooled = nn.Sequential(Conv(channels[-1], width, 1), nn.ReLU(inplace=True))
        self.merge = _build_conv_block((len(rates) + 2) * width, width)
        self.skip = _build_conv_block(channels[0], skip_channels := min(48, width // 2))
        self.fuse = nn.Sequential(
            _build_conv_block(width + skip_channels, width, 1), _build_conv_block(width, width, 1)
        )
        self.classifier = Conv(width, num_classes, 1)

    def compute_hidden(self, maps: Sequence[Tensor]) -> Tensor:
        branch_outputs = [branch(maps[-1]) for branch in self.branches]
        global_features = torch.zeros_like(branch_outputs[0]) + self.pooled(maps[-1].mean((2, 3), keepdim=True))
        context, skip = self.merge(torch.cat([*branch_outputs, global_features], 1)), self.skip(maps[0])
        if not (skip.is_cpu and self.training):
            return self.fuse(torch.cat([skip, resize_bilinear(context, skip.shape[2:]).to(skip.dtype)], 1))
        # This is equivalent, with a fifth of the first convolution's multiplications.
        conv, norm, relu = self.fuse[0].children()
        skip_weight, context_weight = conv.get_parameter("weight").split([skip.shape[1], context.shape[1]], 1)
        convolved = F.conv2d(skip, skip_weight, padding=1) + convolve_upsampled(context, context_weight, skip.shape[2:])
        return self.fuse[1](relu(norm(convolved)))


class _AtrousSum(nn.ModuleList):
    def forward(self, features: Tensor) -> Tensor:
        return torch.stack([conv(features) for conv in self]).sum(0)


class DeepLabV2(Decoder):
    """The DeepLabv2 head, a sum of atrous convolutions (Chen et al., 2017)."""

    def __init__(self, channels: Sequence[int], num_classes: int, width: int, rates: Sequence[int]) -> None:
        super().__init__()
        convs = [Conv(channels[-1], num_classes, 3, padding=rate, dilation=rate) for rate in rates]
        for conv in convs:
            nn.init.normal_(conv.weight, std=0.01)
        self.classifier = _AtrousSum(convs)

    def compute_hidden(self, maps: Sequence[Tensor]) -> Tensor:
        return maps[-1]


class _Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(nn.ReLU(), Conv(width, width, 3, padding=1), nn.ReLU(True), Conv(width, width, 3, padding=1))

    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)


class DPT(Decoder):
    """The DPT decoder (Ranftl et al., 2021) as in UniMatch V2. It reads four equally sized maps of a transformer.

    An optional fifth, finer map with `width` channels may precede them. It is added before the last convolution.
    """

    def __init__(self, channels: Sequence[int], num_classes: int, width: int, rates: Sequence[int]) -> None:
        super().__init__()
        level_channels = [max(8, channels[-1] // divisor) for divisor in (8, 4, 2, 1)]
        first, second, _, last = level_channels
        rescalers = (
            nn.ConvTranspose2d(first, first, 4, 4),
            nn.ConvTranspose2d(second, second, 2, 2),
            nn.Identity(),
            Conv(last, last, 3, 2, 1),
        )
        self.levels = nn.ModuleList(
            nn.Sequential(
                Conv(in_channels, mid_channels, 1), rescale, Conv(mid_channels, width, 3, padding=1, bias=False)
            )
            for in_channels, mid_channels, rescale in zip(channels[-4:], level_channels, rescalers, strict=True)
        )
        self.skips = nn.ModuleList(_Residual(width) for _ in range(3))
        # A 1 x 1 convolution commutes with bilinear upsampling, and costs a quarter as much before it.
        self.fusions = nn.ModuleList(nn.Sequential(_Residual(width), Conv(width, width, 1)) for _ in range(4))
        self.last = nn.Sequential(Conv(width, width, 3, padding=1), nn.ReLU(inplace=True))
        self.classifier = Conv(width, num_classes, 1)

    def compute_hidden(self, maps: Sequence[Tensor]) -> Tensor:
        levels = [level(tokens) for level, tokens in zip(self.levels, maps[-4:], strict=True)]
        fused = self.fusions[3](levels[3])
        for index in (2, 1, 0):
            fused = resize_bilinear(fused, levels[index].shape[2:]) + self.skips[index](levels[index])
            fused = self.fusions[index](fused)
        if len(maps) > 4:
            return self.last((resize_bilinear(fused, maps[0].shape[2:]) + maps[0]).relu_())
        return self.last(resize_bilinear(fused, [2 * side for side in fused.shape[2:]]))


DECODERS = {"deeplabv3+": DeepLabV3Plus, "deeplabv2": DeepLabV2, "dpt": DPT}
