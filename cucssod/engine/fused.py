"""torch's fused optimizers, applied to flat views of the tensors' storage. Every parameter must have a gradient.

On a CPU, torch would copy channels-last tensors to contiguous memory and back, which takes three times as long as
the step.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd


class AdamW(torch.optim.AdamW):
    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights, gradients, first_moments, second_moments = _flatten_group(self, group, "exp_avg", "exp_avg_sq")
            for parameter in group["params"]:
                if "step" not in self.state[parameter]:
                    self.state[parameter]["step"] = parameter.new_zeros(())
            steps = [self.state[parameter]["step"] for parameter in group["params"]]
            (beta1, beta2), options = group["betas"], _get_step_options(self, group, "amsgrad", "eps")
            adamw(weights, gradients, first_moments, second_moments, [], steps, beta1=beta1, beta2=beta2, **options)


class SGD(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights, gradients, momenta = _flatten_group(self, group, "momentum_buffer")
            sgd(weights, gradients, momenta, **_get_step_options(self, group, "momentum", "dampening", "nesterov"))


def _flatten_group(optimizer: torch.optim.Optimizer, group: dict[str, Any], *moment_names: str) -> list[Any]:
    """Return flat views of the parameters, the gradients and each moment. All have the parameter's memory layout."""
    parameters, state = group["params"], optimizer.state
    for parameter in parameters:
        if not state[parameter]:
            state[parameter] = {name: torch.zeros_like(parameter) for name in moment_names}
    moments = ([state[parameter][name] for parameter in parameters] for name in moment_names)
    return list(map(_flatten_storage, (parameters, [parameter.grad for parameter in parameters], *moments)))


def _flatten_storage(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor.as_strided((tensor.numel(),), (1,)) for tensor in tensors]


def _get_step_options(optimizer: torch.optim.Optimizer, group: dict[str, Any], *extra_keys: str) -> dict[str, Any]:
    scaler_options = {name: getattr(optimizer, name, None) for name in ("grad_scale", "found_inf")}  # in fp16
    return scaler_options | {key: group[key] for key in ("fused", "lr", "weight_decay", "maximize", *extra_keys)}
