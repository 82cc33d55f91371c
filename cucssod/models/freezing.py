"""Freezing and batch norm folding for any network, based on its autograd graph."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn

from cucssod.models.layers import Conv, TensorCache


def _count_consumers(outputs: Iterable[Tensor]) -> Counter[Any]:
    """Count the consumers of each autograd node upstream of `outputs`. Being an output counts as one."""
    consumer_counts = Counter(output.grad_fn for output in outputs)
    stack: list[Any] = list(consumer_counts)
    while stack:
        for node, _ in stack.pop().next_functions:
            if node is not None:
                consumer_counts[node] += 1
                if consumer_counts[node] == 1:
                    stack.append(node)
    return consumer_counts


def find_upstream_parameters(outputs: Iterable[Tensor]) -> set[Tensor]:
    return {node.variable for node in _count_consumers(outputs) if hasattr(node, "variable")}


class FoldedConv(Conv):
    """A convolution with the frozen batch norm that follows it folded in.

    The unfolded weight remains the parameter, so that the learning rate and weight decay keep their meaning.
    """

    norm: tuple[nn.BatchNorm2d]  # in a tuple, so that it is not registered and saved twice

    @cached_property
    def _affine_cache(self) -> TensorCache:
        return TensorCache()

    def prepare_weights(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        norm: Any = self.norm[0]

        def compute_scale_and_shift() -> tuple[Tensor, Tensor]:
            scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
            return scale.view(-1, 1, 1, 1), (norm.bias - norm.running_mean * scale).to(dtype)

        scale, shift = self._affine_cache.get(norm.running_var, dtype, compute_scale_and_shift)
        bias = shift if self.bias is None else shift + (self.bias * scale.flatten()).to(dtype)
        return (self.weight * scale).to(dtype), bias


class FoldedNorm(nn.BatchNorm2d):
    """A folded batch norm. It keeps its state under timm's names, so that checkpoints do not depend on folding."""

    def forward(self, input: Tensor) -> Tensor:
        for child in self.children():  # timm keeps dropout and the activation inside some norms
            input = child(input)
        return input


def fold_batch_norms(network: nn.Module, run_network: Callable[[], Sequence[Tensor]]) -> None:
    """Fold each batch norm that is the only consumer of a plain convolution. `run_network` runs a forward pass."""
    conv_by_output: dict[Any, nn.Module] = {}
    norm_by_input: dict[Any, nn.Module] = {}
    call_counts: Counter[nn.Module] = Counter()

    def record_call(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        call_counts[module] += 1
        if isinstance(module, nn.Conv2d):
            conv_by_output[output.grad_fn] = module
        elif module.affine and module.track_running_stats:
            norm_by_input[inputs[0].grad_fn] = module

    foldable_modules = [
        module for module in network.modules() if type(module) in (nn.Conv2d, nn.BatchNorm2d, BatchNormAct2d)
    ]
    hooks = [module.register_forward_hook(record_call) for module in foldable_modules]
    consumer_counts = _count_consumers(run_network())
    for hook in hooks:
        hook.remove()
    for node, norm in norm_by_input.items():
        if (conv := conv_by_output.get(node)) is not None and consumer_counts[node] == call_counts[conv] == call_counts[
            norm
        ] == 1:
            conv.__class__, norm.__class__ = FoldedConv, FoldedNorm
            conv.norm = (norm,)  # type: ignore[assignment]
