"""Accumulation of losses and metrics on the device, which is synchronized only when they are logged."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from cucssod.engine.distributed import DistributedContext
from cucssod.engine.stage import Losses
from cucssod.errors import RunError


class Meter:
    def __init__(self, processes: DistributedContext) -> None:
        self.processes = processes
        self._steps: list[tuple[int, list[str], Tensor, dict[str, float]]] = []

    def add_step(self, step: int, updates: Sequence[Losses]) -> None:
        values: dict[str, Tensor | float] = {
            f"loss/{name}": value for losses in updates for name, value in losses.terms.items()
        }
        values |= {name: value for losses in updates for name, value in losses.metrics.items()}
        tensors = {name: value.detach().float() for name, value in values.items() if isinstance(value, Tensor)}
        host_values = {name: float(value) for name, value in values.items() if name not in tensors}
        self._steps.append((step, list(tensors), torch.stack(list(tensors.values())), host_values))

    def flush_values(self) -> dict[str, np.ndarray]:
        """Return each metric's values of all steps and ranks since the last call. A non-finite loss raises RunError."""
        keys = [(step, name) for step, names, _, _ in self._steps for name in names]
        numbers = torch.cat([values for _, _, values, _ in self._steps]).tolist() if keys else []
        pairs = list(zip(keys, numbers, strict=True))
        pairs += [((step, name), number) for step, _, _, values in self._steps for name, number in values.items()]
        self._steps.clear()
        series: dict[str, list[float]] = {}
        pairs_per_rank = self.processes.gather(pairs)
        for (step, name), number in sorted(chain.from_iterable(pairs_per_rank), key=lambda pair: pair[0][0]):
            if name.startswith("loss/") and not np.isfinite(number):
                raise build_divergence_error(f"the loss {name.removeprefix('loss/')} became {number} at step {step}")
            series.setdefault(name, []).append(number)
        return {name: np.array(values) for name, values in series.items()}


def build_divergence_error(cause: str) -> RunError:
    return RunError(
        f"Training diverged: {cause}. Any earlier checkpoint and model are unchanged. "
        "Train into a new directory with a lower learning rate (--set optimizer.rate=...)."
    )
