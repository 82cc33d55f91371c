import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from cucssod.engine import fused


@pytest.mark.parametrize(("name", "extra_options"), [("AdamW", {"betas": (0.8, 0.99)}), ("SGD", {"momentum": 0.8})])
def test_fused_steps_equal_torch_across_overflows_and_reloads(name, extra_options):
    actual_model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 4, 1)).to(memory_format=torch.channels_last)
    expected_model, options = copy.deepcopy(actual_model), {"lr": 0.01, "weight_decay": 0.1, **extra_options}
    build_optimizer = partial(getattr(fused, name), fused=True, **options)
    optimizers = [
        build_optimizer(actual_model.parameters()),
        getattr(torch.optim, name)(expected_model.parameters(), **options),
    ]
    scalers = [torch.amp.GradScaler("cpu") for _ in optimizers]
    for factor in (torch.inf, 1, torch.inf, 1, 1):
        images = torch.randn(2, 3, 5, 5)
        for model, optimizer, scaler in zip((actual_model, expected_model), optimizers, scalers, strict=True):
            scaler.scale(factor * model(images).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        state, optimizers[0] = optimizers[0].state_dict(), build_optimizer(actual_model.parameters())
        optimizers[0].load_state_dict(state)
    assert_close(actual_model.state_dict(), expected_model.state_dict())
