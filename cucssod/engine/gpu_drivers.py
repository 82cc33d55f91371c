"""A test for GPU drivers that does not import torch."""

import shutil
import sys
from pathlib import Path

DEVICE_DIRECTORY = Path("/dev")
DEVICE_FILE_PATTERNS = ("nvidia*", "nvmap", "kfd", "dxg")  # for NVIDIA, Jetson, ROCm and WSL


def is_gpu_possible() -> bool:
    """Return false only if torch cannot find a GPU, because this is Linux without a GPU compute driver."""
    if sys.platform != "linux" or shutil.which("nvidia-smi"):
        return True
    return any(any(DEVICE_DIRECTORY.glob(pattern)) for pattern in DEVICE_FILE_PATTERNS)
