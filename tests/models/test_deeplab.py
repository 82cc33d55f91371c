import pytest
import torch
import torch.nn.functional as F

from cucssod.models.decoders import DeepLabV3Plus
from cucssod.models.layers import AtrousConv, convolve_upsampled


@pytest.mark.parametrize("size", [(1, 1), (8, 8), (6, 21), (21, 13), (7, 40), (60, 60)])
@pytest.mark.parametrize("rate", [1, 6, 12])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_atrous_conv_equals_a_dilated_convolution_in_values_and_gradients(size, rate, dtype, tolerance):
    torch.manual_seed(0)
    layer = AtrousConv(5, 3, rate).to(memory_format=torch.channels_last)
    maps, upstream = torch.randn(2, 5, *size, requires_grad=True), torch.randn(2, 3, *size)
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        actual = layer(maps)
    expected = F.conv2d(maps, layer.weight, padding=rate, dilation=rate)

    assert actual.dtype == dtype
    actual_tensors, expected_tensors = (
        [out, *torch.autograd.grad(out, [maps, layer.weight], upstream)] for out in (actual, expected)
    )
    for actual_tensor, expected_tensor in zip(actual_tensors, expected_tensors, strict=True):
        assert (actual_tensor - expected_tensor).abs().max() <= tolerance * expected_tensor.abs().max()


@pytest.mark.parametrize(
    ("coarse", "fine"), [((1, 1), (4, 4)), ((3, 5), (12, 20)), ((6, 4), (11, 9)), ((4, 4), (4, 4))]
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_convolve_upsampled_equals_upsampling_then_convolution(coarse, fine, dtype, tolerance):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((2, 5, *coarse), (3, 5, 3, 3))]
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        actual = convolve_upsampled(*inputs, fine)
    expected = F.conv2d(F.interpolate(inputs[0], fine, mode="bilinear"), inputs[1], padding=1)

    upstream = torch.randn_like(expected)
    actual_tensors, expected_tensors = (
        [out, *torch.autograd.grad(out, inputs, upstream)] for out in (actual, expected)
    )
    for actual_tensor, expected_tensor in zip(actual_tensors, expected_tensors, strict=True):
        assert (actual_tensor - expected_tensor).abs().max() <= tolerance * expected_tensor.abs().max()


def test_deeplab_training_path_equals_its_inference_path():
    torch.manual_seed(0)
    head, maps = DeepLabV3Plus([6, 10], 3, 16, [2, 6]).eval(), [torch.randn(2, 6, 20, 28), torch.randn(2, 10, 5, 7)]
    expected = head(maps)
    for module in head.modules():
        module.training = not isinstance(module, torch.nn.BatchNorm2d)
    torch.testing.assert_close(head(maps), expected)
