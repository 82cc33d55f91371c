"""Collective operations over the processes that torchrun started. With one process, they do nothing."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from cucssod.errors import InputError, RunError

UNBOUNDED_TIMEOUT = timedelta(days=365)  # torch has no value for "no timeout"


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    count: int = 1

    @property
    def is_main_process(self) -> bool:
        """Return whether this is rank 0, which schedules the budget and writes the files."""
        return self.rank == 0

    def gather[T](self, value: T) -> list[T]:
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        with _wait_for_peers() as group:
            dist.all_gather_object(values, value, group)
        return values

    def run_on_main_process[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0, and return its result or raise its InputError or RunError on all ranks."""
        if self.count == 1:
            return function()
        result: list[Any] = [None]
        if self.is_main_process:
            try:
                result = [function()]
            except (InputError, RunError) as error:
                result = [error]
        with _wait_for_peers() as group:
            dist.broadcast_object_list(result, src=0, group=group)
        if isinstance(result[0], InputError | RunError):
            raise result[0]
        return result[0]

    def all_reduce_max(self, values: Sequence[float]) -> list[float]:
        """Return the elementwise maximum over the ranks. It is computed on the CPU, so no GPU is synchronized."""
        if self.count == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def all_reduce_mean(self, tensors: Sequence[Tensor]) -> None:
        """Average `tensors` in place with one all-reduce.

        Unlike DistributedDataParallel, this does not depend on how a model was called.
        """
        if self.count == 1:
            return
        flat = torch.cat([tensor.flatten() for tensor in tensors]).div_(self.count)
        dist.all_reduce(flat)
        chunks = flat.split([tensor.numel() for tensor in tensors])
        torch._foreach_copy_(list(tensors), [chunk.view(t.shape) for chunk, t in zip(chunks, tensors, strict=True)])


@cache
def _get_unbounded_group() -> Any:
    """Return the process group without a timeout. All ranks must make the first call together."""
    return dist.new_group(backend="gloo", timeout=UNBOUNDED_TIMEOUT)


@contextmanager
def _wait_for_peers() -> Iterator[Any]:
    """Yield the group for a collective that follows work of any duration on another rank.

    A rank that exits closes its sockets, which fails the collective at once. Gradients use the default group, whose
    timeout still detects a stalled step.
    """
    try:
        yield _get_unbounded_group()
    except RuntimeError as error:
        if "by peer" not in str(error):  # gloo has no exception class for a closed or reset connection
            raise
        raise RunError(f"Rank {dist.get_rank()} stopped because another rank exited. See that rank's error.") from None


def get_world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def join_processes(device: torch.device) -> DistributedContext:
    if get_world_size() == 1:
        return DistributedContext()
    if device.type == "mps":
        raise InputError("Several processes cannot share an Apple GPU. Run one process, or add --device cpu.")
    # The group lasts as long as the process, so that a script can call one command after another.
    if not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        atexit.register(dist.destroy_process_group)
        _get_unbounded_group.cache_clear()
    _get_unbounded_group()
    return DistributedContext(dist.get_rank(), dist.get_world_size())
