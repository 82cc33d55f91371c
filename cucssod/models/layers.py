"""Convolutions and linear layers that cache their cast weights, with fast paths for CPUs."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MAX_VALID_TAP_FRACTION = 2 / 3  # with more kernel taps inside the map, one convolution is faster than a product per tap


def get_compute_dtype(tensor: Tensor) -> torch.dtype:
    """Return the autocast dtype if autocast is enabled on the device of `tensor`, else the dtype of `tensor`."""
    device_type = tensor.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else tensor.dtype


class TensorCache:
    """Caches tensors that are computed from a source tensor until that source changes."""

    def __init__(self) -> None:
        self._key: object = None

    def get(self, source: Tensor, dtype: torch.dtype, compute: Callable[[], tuple[Tensor, Any]]) -> tuple[Tensor, Any]:
        if source.is_cuda and torch.cuda.is_current_stream_capturing():  # a replay would not check the version
            return compute()
        # The EMA update and load_state_dict write a whole layer in place, which increments each tensor's version.
        key = (dtype, source._version, source.device, source.dtype, id(source))
        if key != self._key:
            self._key, self._value = key, compute()
        return self._value


class _CachedWeights(nn.Module):
    """A layer that caches the cast of its frozen weights, which autocast would repeat in every call."""

    weight: Tensor
    bias: Any

    @cached_property
    def _cast_cache(self) -> TensorCache:
        return TensorCache()

    def prepare_weights(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        return self.weight.to(dtype), None if self.bias is None else self.bias.to(dtype)

    def get_prepared_weights(self) -> tuple[Tensor, Tensor | None]:
        dtype = get_compute_dtype(self.weight)
        if self.weight.requires_grad:
            return self.prepare_weights(dtype)
        return self._cast_cache.get(self.weight, dtype, lambda: self.prepare_weights(dtype))


class Conv(_CachedWeights, nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, *self.get_prepared_weights())


class AtrousConv(Conv):
    """A 3 x 3 convolution without bias, dilated and padded by `rate`.

    At the size of a training crop most kernel taps read padding, but the CPU kernel still computes their gradients.
    """

    def __init__(self, in_channels: int, out_channels: int, rate: int) -> None:
        super().__init__(in_channels, out_channels, 3, padding=rate, dilation=rate, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        if not (input.is_cpu and self.training):
            return super().forward(input)
        rate, (height, width), dtype = self.dilation[0], input.shape[2:], get_compute_dtype(input)
        valid_tap_fraction = math.prod((side + 2 * max(0, side - rate)) / (3 * side) for side in (height, width))
        if valid_tap_fraction > MAX_VALID_TAP_FRACTION:
            return super().forward(input)
        pixels = input.permute(0, 2, 3, 1).to(dtype)  # [B, H, W, I]
        shifts = product((-rate, 0, rate), repeat=2)
        taps = dict(zip(shifts, self.weight.permute(0, 2, 3, 1).flatten(1, 2).unbind(1), strict=True))  # each [O, I]
        output = apply_linear(pixels, taps.pop((0, 0)).to(dtype).contiguous(), None)
        for (y, x), tap in taps.items():
            if abs(y) < height and abs(x) < width:
                shifted_pixels = pixels[:, _get_overlap_slice(y, height), _get_overlap_slice(x, width)].contiguous()
                output[:, _get_overlap_slice(-y, height), _get_overlap_slice(-x, width)] += apply_linear(
                    shifted_pixels, tap.to(dtype).contiguous(), None
                )
        return output.permute(0, 3, 1, 2)


def _get_overlap_slice(shift: int, side: int) -> slice:
    return slice(max(0, shift), side + min(0, shift))


def convolve_upsampled(coarse: Tensor, weight: Tensor, size: Sequence[int]) -> Tensor:
    """Upsample `coarse` [B, I, h, w] bilinearly to `size`, and apply the padded convolution `weight` [O, I, 3, 3].

    Both steps are linear, so each tap's product is computed before the upsampling, on far fewer pixels.
    """
    dtype, (batch_size, _, height, width), out_channels = get_compute_dtype(coarse), coarse.shape, len(weight)

    def build_interpolation_matrix(side: int, output_side: int) -> Tensor:
        """Return the weights [output_side, side * 3] of each coarse position's taps in each output position."""
        coefficients = F.interpolate(torch.eye(side, device=coarse.device)[None], output_side, mode="linear")[0].T
        return F.pad(coefficients, (0, 0, 1, 1)).unfold(0, 3, 1).flatten(1).to(dtype)

    weight = weight.to(dtype).permute(3, 2, 0, 1).flatten(0, 2)
    taps = apply_linear(coarse.permute(0, 2, 3, 1).to(dtype), weight, None)  # [B, h, w, (x tap, y tap, O)]
    rows = torch.bmm(
        build_interpolation_matrix(width, size[1]).expand(batch_size * height, -1, -1),
        taps.reshape(-1, 3 * width, 3 * out_channels),
    )
    # [B, (h, y tap), (W, O)]
    rows = rows.unflatten(2, (3, out_channels)).transpose(1, 2).reshape(batch_size, 3 * height, -1)
    output = torch.bmm(build_interpolation_matrix(height, size[0]).expand(batch_size, -1, -1), rows)
    return output.unflatten(2, (-1, out_channels)).permute(0, 3, 1, 2)


class Linear(_CachedWeights, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return apply_linear(input, *self.get_prepared_weights())


def apply_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply `weight` [O, I] and `bias` to `inputs` [..., I], like F.linear."""
    if not (inputs.is_cpu and weight.dtype == torch.float32 and inputs.numel()):
        return F.linear(inputs, weight, bias)
    # fp32 products go to MKL, which runs at half speed on AMD processors; a 1 x 1 convolution goes to oneDNN.
    pixels = inputs.reshape(1, -1, 1, inputs.shape[-1]).permute(0, 3, 1, 2)
    outputs = F.conv2d(pixels, weight[:, None, None].permute(0, 3, 1, 2), bias)
    return outputs.permute(0, 2, 3, 1).reshape(*inputs.shape[:-1], -1)


def apply_dropout(inputs: Tensor, rate: float) -> Tensor:
    if not (rate and inputs.is_cpu):
        return F.dropout(inputs, rate)
    # A CPU generates random numbers serially, so each 64-bit number is split among four units.
    random_bits = (
        torch.empty(math.ceil(inputs.numel() / 4), dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
    )
    keep_mask = (random_bits[: inputs.numel()].view(inputs.shape) >= int(rate * 2**16) - 2**15).view(torch.uint8)
    return inputs * keep_mask.to(inputs.dtype) * (1 / (1 - rate))
