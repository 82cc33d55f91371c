"""The stages and updates that a method passes to the trainer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from cucssod.engine.ema import EmaGroup
from cucssod.engine.settings import OptimizerSettings
from cucssod.loading.loader import Batch, DataSource
from cucssod.ops.transfer import copy_to_device


@dataclass(frozen=True)
class Losses:
    terms: Mapping[str, Tensor]  # their sum is minimised
    metrics: Mapping[str, Tensor | float] = field(default_factory=dict)  # scalars that are only logged


def to_metric_tensors(values: Mapping[str, float], device: torch.device) -> dict[str, Tensor]:
    return dict(zip(values, copy_to_device(list(values.values()), device, torch.float32), strict=True))


@dataclass(frozen=True)
class Update:
    """One optimizer step. It updates only `model`, even if the losses depend on other modules."""

    model: nn.Module
    compute_losses: Callable[[Batch], Losses]
    backbone: nn.Module | None = None  # the submodule of `model` to which optimizer.backbone_rate applies
    output_parameters: Sequence[Tensor] = ()  # with one row per class, which Muon must not mix
    shared_statistics: Sequence[Tensor] = ()  # running statistics, averaged over the ranks after each step
    optimizer: OptimizerSettings | None = None  # overrides the run's optimizer settings


@dataclass(frozen=True)
class Stage:
    """A stage that trains for a fraction of the run's budget."""

    name: str
    budget_fraction: float  # relative to the sum over all stages
    streams: Mapping[str, DataSource] | Callable[[], Mapping[str, DataSource]]  # a function if they need stored labels
    updates: Sequence[Update]  # run in order on each batch
    models: Sequence[str]  # names of the submodules to validate, if any; the first is selected by default
    on_start: Callable[[], object] = lambda: None  # runs once, and not again after a resume
    # Returns the EMA update after a step, given the stage's completed steps and its expected length.
    get_ema_groups: Callable[[int, float], Sequence[EmaGroup]] = lambda step, stage_length: ()
    min_steps: int = 0  # for a first stage, which is extended to this length; if that is too long, it is the only one


@dataclass(frozen=True)
class LabelStage:
    """A stage that runs inference on images. The trainer stores the predictions under the stage's name."""

    name: str
    image_indices: np.ndarray  # in the order of processing
    predict_shard: Callable[[list[int]], Mapping[str, np.ndarray]]  # image indices -> arrays to store
    time_fraction: float  # the maximum fraction of a timed run
    forward_passes: float = 1  # the cost of one image in forward passes of the student, for the time estimate
