"""The device and the precision that a command runs with."""

import ctypes
import logging
import os
import platform
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch

from cucssod.engine.distributed import DistributedContext, get_world_size, join_processes
from cucssod.errors import InputError, RunError
from cucssod.loading.sampling import create_rng

log = logging.getLogger(__name__)
OUT_OF_MEMORY_MESSAGES = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "bad_alloc",
    "could not create a primitive",
)
PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class DeviceContext:
    device: torch.device
    precision: str
    processes: DistributedContext

    def autocast(self) -> torch.autocast:
        is_reduced = self.precision != "fp32"
        return torch.autocast(self.device.type, PRECISIONS[self.precision] if is_reduced else None, enabled=is_reduced)

    def seed_generators(self, *key: int | str) -> None:
        """Seed torch's random number generators with a hash of `key`."""
        seed = int(create_rng(*key).integers(2**62))
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def fork_random_state(self) -> AbstractContextManager[None]:
        """Return a context that restores the caller's random state on exit."""
        return torch.random.fork_rng([self.device.index] if self.device.type == "cuda" else [], device_type="cuda")

    def run_sharded[T](self, function: Callable[[slice], T]) -> list[T]:
        """Run `function` under autocast on this rank's slice of a list, and return the results of all ranks."""
        with self.autocast():
            return self.processes.gather(function(slice(self.processes.rank, None, self.processes.count)))


def choose_device(name: str) -> torch.device:
    """Return the device that `name` selects. "auto" falls back to the CPU, with a warning, if CUDA is unusable."""
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    available = [backend for backend, count in counts.items() if count]
    # torch counts no GPU if the driver does not load, or if it is built without CUDA.
    has_uncounted_gpu = not counts["cuda"] and "CUDA_VISIBLE_DEVICES" not in os.environ and shutil.which("nvidia-smi")
    default_backend = "cuda" if has_uncounted_gpu and torch.version.cuda else available[0]
    backend, _, index = (default_backend if name == "auto" else name).partition(":")
    index = index or (os.environ.get("LOCAL_RANK", "0") if backend == "cuda" else "0")
    exists = index.isdecimal() and int(index) < counts.get(backend, 0)
    if backend == "cuda" and (exists or has_uncounted_gpu) and (cause := _find_cuda_error(int(index) if exists else 0)):
        problem = (
            f"torch {torch.__version__} cannot use the GPU cuda:{index} ({cause}). Update the NVIDIA driver, or "
            "install a build of torch and torchvision for this GPU from https://pytorch.org/get-started."
        )
        # With a working driver the other ranks may have usable GPUs, and all ranks need one device type.
        if name != "auto" or (get_world_size() > 1 and torch.cuda.is_available()):
            raise InputError(f"--device {name}: {problem} To run without the GPU, use --device cpu.")
        log.warning(f"Running on the CPU: {problem} --device cpu silences this warning.")
        return torch.device("cpu")
    if not exists:
        raise InputError(
            f"--device {name}: PyTorch sees no such device here ({counts['cuda']} CUDA GPUs). "
            f"Use auto or one of: {', '.join(available)}."
        )
    return torch.device(backend, int(index)) if backend == "cuda" else torch.device(backend)


def _find_cuda_error(index: int) -> str | None:
    """Run a convolution on the GPU `index`, and return the first line of the error, if any.

    `device_count` also counts a GPU whose driver is too old, and `is_available` one that torch has no kernels for.
    """
    try:
        ones = torch.ones(1, 1, 2, 2, device=torch.device("cuda", index))
        torch.conv2d(ones, ones).item()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return None


def choose_precision(name: str, device: torch.device) -> str:
    if name in PRECISIONS:
        return name
    if name != "auto":
        raise InputError(f"--precision {name} is unknown. Use auto, bf16, fp16 or fp32.")
    if device.type == "cuda":
        major_version = torch.cuda.get_device_capability(device)[0]
        return "bf16" if major_version >= 8 else "fp16" if major_version == 7 else "fp32"
    # Without these instructions a CPU emulates bf16, which is slower than fp32.
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"


def _warn_if_cuda_unavailable() -> None:
    """Warn if there is an NVIDIA driver but torch is built without CUDA, as pip's default is on Windows."""
    if torch.version.cuda is None and shutil.which("nvidia-smi"):
        log.warning(
            f"This machine has an NVIDIA driver, but torch {torch.__version__} is built for the CPU alone. For the "
            "GPU, install torch and torchvision as https://pytorch.org/get-started shows. --device cpu silences this."
        )


def _tune_cpu_memory() -> None:
    # PyTorch keeps a second cache of convolution kernels above oneDNN's. It grows with each new image shape.
    os.environ.setdefault("LRU_CACHE_CAPACITY", "1")
    # glibc returns each large allocation to the kernel, which causes page faults in the next step.
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # mallopt's parameter numbers
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)


@contextmanager
def open_device_context(
    device: str = "auto", precision: str = "auto", *, alone: bool = False
) -> Iterator[DeviceContext]:
    """Yield the device context. With `alone`, a process under torchrun does not join the process group."""
    selected_device = choose_device(device)
    precision = choose_precision(precision, selected_device)
    if device == "auto" and selected_device.type == "cpu":
        _warn_if_cuda_unavailable()
    if selected_device.type == "cpu":
        _tune_cpu_memory()
    elif selected_device.type == "cuda":
        torch.cuda.set_device(selected_device)
    hardware = DeviceContext(
        selected_device, precision, DistributedContext() if alone else join_processes(selected_device)
    )
    with hardware.fork_random_state():
        try:
            yield hardware
        except (RuntimeError, MemoryError) as error:
            # Only CUDA has an error class for this.
            if isinstance(error, RuntimeError) and not any(message in str(error) for message in OUT_OF_MEMORY_MESSAGES):
                raise
            raise RunError(
                f"{selected_device} ran out of memory. Close other programs on it, or train with a smaller --size or "
                "batch (--set batch.labeled=N --set batch.unlabeled=N)."
            ) from None
