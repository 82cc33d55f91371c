import pytest
import torch
from torch.testing import assert_close

from cucssod.engine.device import DeviceContext
from cucssod.engine.distributed import DistributedContext
from cucssod.engine.muon import NEWTON_SCHULZ_COEFFICIENTS, Muon, orthogonalize_matrices
from cucssod.engine.optimizer import OptimizerWrapper
from cucssod.methods import Supervised
from cucssod.models.build import build_detector
from tests.helpers import build_tiny_settings


def test_muon_excludes_backbone_and_class_parameters_with_many_classes():
    settings = build_tiny_settings("supervised")
    method = Supervised(settings, build_detector(settings.model, num_classes=80))
    optimizer = OptimizerWrapper(
        method.build_update(None), settings.optimizer, DeviceContext(torch.device("cpu"), "fp32", DistributedContext())
    )
    muon_parameters = set(optimizer.optimizers["muon"].param_groups[0]["params"])
    layers = {
        ".".join(name.split(".")[:2]) for name, weight in method.student.named_parameters() if weight in muon_parameters
    }
    assert layers == {"fpn.laterals", "fpn.outputs", "rpn.conv", "roi_head.first", "roi_head.second"}


@pytest.mark.parametrize("shape", [(32, 300), (80, 40), (48, 48)])
def test_newton_schulz_iterations_change_only_singular_values(shape):
    matrix, (a, b, c) = torch.randn(shape, dtype=torch.float64), NEWTON_SCHULZ_COEFFICIENTS
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(4):
        values = a * values + b * values**3 + c * values**5
    actual, transposed = orthogonalize_matrices([torch.stack([matrix, 0 * matrix]), 1e-4 * matrix.T[None]])
    assert_close(actual[0], left * values @ right)
    assert_close(transposed[0].T, left * values @ right)
    assert not actual[1].any()


@pytest.mark.parametrize(("shape", "block_count"), [((256, 200), 2), ((257, 200), 3), ((256, 8, 3, 3), 2)])
def test_wide_layer_update_equals_separate_updates_of_its_row_blocks(shape, block_count):
    weight = torch.randn(shape)
    weight.grad = torch.randn_like(weight)
    blocks = [block.clone() for block in weight.chunk(block_count)]
    for block, gradient in zip(blocks, weight.grad.clone().chunk(block_count), strict=True):
        block.grad = gradient
    for parameter in (weight, *blocks):
        Muon([parameter], lr=0.1, weight_decay=0.1, dtype=torch.float32).step()
    assert_close(weight, torch.cat(blocks))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_convolution_update_equals_torch_muon_on_flattened_weight(dtype):
    weight = torch.randn(32, 16, 3, 3).contiguous(memory_format=torch.channels_last)
    initial_weight, matrix = weight.clone(), weight.flatten(1).clone()
    options = {"lr": 0.01, "weight_decay": 0.1}
    optimizer = Muon([weight], dtype=dtype, **options)
    reference_optimizer = torch.optim.Muon(
        [matrix], momentum=0.9, ns_steps=4, adjust_lr_fn="match_rms_adamw", **options
    )
    for _ in range(3):
        weight.grad = torch.randn_like(weight)
        matrix.grad = weight.grad.flatten(1).clone()
        optimizer.step()
        reference_optimizer.step()
    assert (weight.flatten(1) - matrix).norm() < 0.1 * (weight - initial_weight).norm()  # torch's computes in bf16
