import pytest
from torch import nn

from cucssod.engine.device import open_device_context
from cucssod.engine.optimizer import OptimizerWrapper
from cucssod.engine.settings import OptimizerSettings
from cucssod.engine.stage import Losses, Update


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_step_clips_the_joint_gradient_norm_and_applies_learning_rate_factors(precision):
    model = nn.ModuleList([nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)])
    model[1].learning_rate_factor = 10
    first, second = (nn.init.zeros_(layer.weight) for layer in model)
    update = Update(model, lambda batch: Losses({"loss": (3 * first + 4 * second).sum()}))
    with open_device_context("cpu", precision) as hardware:
        OptimizerWrapper(update, OptimizerSettings(max_gradient_norm=0.5), hardware).step({}, learning_rate=1)
    assert [first.item(), second.item()] == pytest.approx([-0.3, -4], rel=1e-4)
