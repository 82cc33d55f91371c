"""The teacher's exponential moving average (EMA) of the student."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn


class TensorPairs(NamedTuple):
    teacher: list[Tensor]
    student: list[Tensor]


class EmaGroup(NamedTuple):
    """Tensors that are updated as teacher = momentum * teacher + (1 - momentum) * student."""

    pairs: TensorPairs
    momentum: float


def get_weight_pairs(teacher: nn.Module, student: nn.Module) -> TensorPairs:
    """Return the trainable parameters of both models. The frozen ones are already equal."""
    pairs = [(t, s) for t, s in zip(teacher.parameters(), student.parameters(), strict=True) if s.requires_grad]
    return TensorPairs([t for t, _ in pairs], [s for _, s in pairs])


def get_statistic_pairs(teacher: nn.Module, student: nn.Module) -> TensorPairs:
    """Return both models' running means and variances, for the student's batch norms in training mode."""
    names = list(get_running_statistics(student))
    return TensorPairs([teacher.get_buffer(n) for n in names], [student.get_buffer(n) for n in names])


def get_running_statistics(model: nn.Module) -> dict[str, Tensor]:
    return {
        name: buffer
        for prefix, module in model.named_modules()
        if module.training
        for name, buffer in module.named_buffers(prefix, recurse=False)
        if name.endswith(("running_mean", "running_var"))
    }


@torch.no_grad()
def update_teacher(groups: Sequence[EmaGroup]) -> None:
    """Apply one EMA update. The weights stay in fp32, since bf16 would round an update of 0.001 to zero."""
    for pairs, momentum in groups:
        if pairs.teacher:
            torch._foreach_lerp_(pairs.teacher, pairs.student, 1 - momentum)
            # Layers cache casts of their weights by version, which CUDA's fused kernel does not increment.
            torch.autograd.graph.increment_version(pairs.teacher)
