"""Host-to-device transfers."""

from typing import Any

import torch
from torch import Tensor


def copy_to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy `values` to `device` asynchronously. A blocking copy to a CUDA device would wait for all queued kernels."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
