"""The optimizer step: mixed precision, backward pass, gradient averaging and the learning rate schedule."""

import math
from typing import Any

import torch

from cucssod.engine.device import DeviceContext
from cucssod.engine.ema import get_running_statistics
from cucssod.engine.fused import SGD, AdamW
from cucssod.engine.muon import Muon, is_muon_parameter
from cucssod.engine.settings import OptimizerSettings
from cucssod.engine.stage import Losses, Update
from cucssod.loading.loader import Batch


def compute_learning_rate(settings: OptimizerSettings, progress: float) -> float:
    """Return the learning rate at `progress`, which runs from 0 to 1 over a stage."""
    warmup_factor = min(1, 0.001 + 0.999 * progress / settings.warmup) if settings.warmup else 1
    decay_factors = {
        "steps": 0.1 ** ((progress >= 2 / 3) + (progress >= 8 / 9)),
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "poly": (1 - progress) ** 0.9,
        "constant": 1,
    }
    return settings.rate * warmup_factor * decay_factors[settings.decay]


class OptimizerWrapper:
    def __init__(self, update: Update, settings: OptimizerSettings, hardware: DeviceContext) -> None:
        self.update, self.hardware = update, hardware
        self.settings = settings = update.optimizer or settings
        self.parameters = [parameter for parameter in update.model.parameters() if parameter.requires_grad]
        self.statistics = [*get_running_statistics(update.model).values(), *update.shared_statistics]
        backbone = set(update.backbone.parameters()) if update.backbone is not None else set()
        output_parameters = set(update.output_parameters)
        head_parameters = [p for p in self.parameters if p not in backbone]
        candidates = head_parameters if settings.name == "muon" else []
        muon_parameters = dict.fromkeys(p for p in candidates if is_muon_parameter(p) and p not in output_parameters)
        # "share" is the learning rate multiplier. Checkpoints store it under that key.
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.parameters if p in backbone], "share": settings.backbone_rate},
            {"params": [p for p in head_parameters if p not in muon_parameters], "share": 1.0},
        ]
        factors = {
            parameter: factor
            for module in update.model.modules()
            if (factor := getattr(module, "learning_rate_factor", None))
            for parameter in module.parameters()
        }
        for group in groups:
            group["params"] = [p for p in group["params"] if p not in factors]
        for factor in dict.fromkeys(factors.values()):
            parameters = [p for p in self.parameters if factors.get(p) == factor and p not in muon_parameters]
            groups.append({"params": parameters, "share": factor})
        options: dict[str, Any] = {"lr": settings.rate, "weight_decay": settings.weight_decay}
        self.optimizers: dict[str, torch.optim.Optimizer] = {}
        if settings.name == "sgd":
            self.optimizers["optimizer"] = SGD(groups, momentum=settings.momentum, fused=True, **options)
        else:
            self.optimizers["optimizer"] = AdamW(groups, betas=(settings.momentum, 0.999), fused=True, **options)
        if muon_parameters:
            dtype = torch.bfloat16 if hardware.precision == "bf16" else torch.float32
            self.optimizers["muon"] = Muon([{"params": list(muon_parameters), "share": 1.0}], dtype=dtype, **options)
        self.scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        self.learning_rate = torch.zeros((), device=hardware.device)  # a CUDA graph would record a float as a constant

    def step(self, batch: Batch, learning_rate: float) -> Losses:
        self.learning_rate.fill_(learning_rate)
        with self.hardware.autocast():
            losses = self.update.compute_losses(batch)
        total = torch.stack(list(losses.terms.values())).sum()
        if total.requires_grad:
            self.scaler.scale(total).backward(inputs=self.parameters)
        gradients = []
        for parameter in self.parameters:
            # All ranks reduce all gradients, including those of parameters that their batch did not use.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        self.hardware.processes.all_reduce_mean(gradients + self.statistics)
        if self.settings.max_gradient_norm:
            for optimizer in self.optimizers.values():
                self.scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(self.parameters, self.settings.max_gradient_norm)
        for optimizer in self.optimizers.values():
            for group in optimizer.param_groups:
                group["lr"] = self.learning_rate * group["share"]
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        return losses

    def state_dict(self) -> dict[str, Any]:
        state = {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()}
        return state | {"scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(state[name])
        if state["scaler"]:  # empty unless the checkpoint was trained in fp16
            self.scaler.load_state_dict(state["scaler"])
