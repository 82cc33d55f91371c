import numpy as np
import onnx
import onnx.parser
import pytest
import torch
import torch.nn.functional as F

from cucssod.inference.onnx_passes import OPSET, convert_to_fp16, expand_antialiased_resizes
from tests.onnx_runtimes import each_runtime, open_runtime


def parse_graph(text, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {OPSET}]>' + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in constants.items())
    return onnx.shape_inference.infer_shapes(model)


@each_runtime
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_expanded_resize_equals_torch(mode, runtime):
    text = f"""graph (float[2, 3, ?, ?] maps) => (float[2, 3, 16, 23] resized) {{
        resized = Resize <mode = "{mode}", antialias = 1> (maps, "", "", shape)
    }}"""
    model = expand_antialiased_resizes(parse_graph(text, shape=np.array([2, 3, 16, 23])))
    assert "Resize" not in {node.op_type for node in model.graph.node} and not model.functions
    run_graph = open_runtime(runtime, model.SerializeToString())
    for size in [(16, 23), (37, 37), (32, 46), (301, 9), (1, 500), (5, 7)]:
        maps = torch.rand(2, 3, *size)
        expected = F.interpolate(maps, (16, 23), mode=f"bi{mode}", antialias=True)
        np.testing.assert_allclose(run_graph(maps.numpy())[0], expected, atol=1e-4)


@each_runtime
def test_fp16_conversion_keeps_coordinates_and_large_constants_in_fp32(runtime):
    text = """graph (float[5, 4] coordinates) => (float[5, 4] shifted, float[5, 4] scaled, float[5, 4] hidden) {
        product = MatMul (coordinates, weight)
        hidden = Relu (product)
        shifted = Add (hidden, coordinates)
        scaled = Mul (hidden, factor)
    }"""
    weight, coordinates = torch.rand(4, 4).numpy() / 4000, 4000 * torch.rand(5, 4).numpy()
    convert_to_fp16(model := parse_graph(text, weight=weight, factor=np.array(1e6, np.float32)))
    onnx.checker.check_model(model, full_check=True)
    assert [tensor.data_type for tensor in model.graph.initializer if tensor.dims] == [onnx.TensorProto.FLOAT16]
    shifted, scaled, _ = open_runtime(runtime, model.SerializeToString())(coordinates)
    np.testing.assert_allclose(shifted, coordinates + coordinates @ weight, atol=0.01)
    np.testing.assert_allclose(scaled, 1e6 * coordinates @ weight, rtol=0.01)
