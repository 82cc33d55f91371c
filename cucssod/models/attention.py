"""Attention as two matrix products, which in bf16 on a CPU is over twice as fast as torch's fused kernel."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

MAX_TOKENS = 2048  # above this, the attention weights of one image take too much memory


class PlainAttention(TorchFunctionMode):
    """A context manager that replaces each call of the fused kernel that uses no optional arguments."""

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            function is not F.scaled_dot_product_attention
            or any(torch.is_tensor(option) or option for option in (*args[3:], *kwargs.values()))
            or args[0].ndim != 4
            or args[1].shape[2] > MAX_TOKENS
        ):
            return function(*args, **kwargs)
        # One image at a time, so that the attention weights [heads, N, N] stay in the CPU cache.
        scale = args[0].shape[3] ** -0.5
        return torch.stack([((q * scale) @ k.mT).softmax(-1) @ v for q, k, v in zip(*args[:3], strict=True)])
