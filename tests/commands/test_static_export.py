import json
import runpy

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn

import cucssod
from cucssod.inference.model_file import load_detector
from cucssod.inference.onnx_file import StaticShape, encode_onnx
from tests.helpers import CPU, ROOT
from tests.onnx_runtimes import each_runtime, open_runtime

STORED_RUN = ROOT / "tests" / "stored" / "v1" / "run"
# The operators that the exports use. The support matrix of TensorRT 10.15's ONNX parser lists each as supported.
TENSORRT_OPERATORS = {
    "Abs", "Add", "And", "ArgMax", "AveragePool", "BatchNormalization", "Cast", "Clip", "Concat", "ConstantOfShape",
    "Conv", "ConvTranspose", "Div", "Equal", "Erf", "Exp", "Expand", "Flatten", "Floor", "Gather", "GatherElements",
    "GatherND", "Gemm", "Greater", "Identity", "InstanceNormalization", "LayerNormalization", "Less", "Log", "MatMul",
    "Max", "MaxPool", "Min", "Mod", "Mul", "NonMaxSuppression", "Pad", "ReduceMax", "ReduceMean", "ReduceSum", "Relu",
    "Reshape", "Resize", "RoiAlign", "Round", "ScatterElements", "Shape", "Sign", "Slice", "Softmax", "Split", "Sqrt",
    "Squeeze", "Sub", "Tile", "TopK", "Transpose", "Unsqueeze", "Where",
}  # fmt: skip


@pytest.fixture(scope="module")
def static_detector(trained, tmp_path_factory):
    return cucssod.export(trained.run, out=tmp_path_factory.mktemp("static") / "model.onnx", size="128x192", batch=3)


@pytest.fixture(scope="module")
def static_segmenter(segmenter, tmp_path_factory):
    out = tmp_path_factory.mktemp("static") / "model.onnx"
    return cucssod.export(segmenter.run, out=out, size=(75, 130), batch=2, precision="fp16")


def read_properties(path):
    return json.loads(onnx.load(path).metadata_props[0].value)


def test_static_graphs_meet_the_restrictions_of_tensorrt(static_detector, static_segmenter):
    for result in (static_detector, static_segmenter):
        onnx.checker.check_model(result.out, full_check=True)
        graph = onnx.load(result.out).graph
        assert {node.op_type for node in graph.node} <= TENSORRT_OPERATORS
        assert not any(field.name == "antialias" and field.i for node in graph.node for field in node.attribute)
        types = [value.type.tensor_type for value in (*graph.input, *graph.output)]
        shapes = [[dimension.dim_value for dimension in tensor_type.shape.dim] for tensor_type in types]
        assert shapes[0] == result.input_shape == read_properties(result.out)["input"]["shape"]
        assert all(shape[0] == shapes[0][0] and min(shape) > 0 for shape in shapes)
        assert {tensor_type.elem_type for tensor_type in types[1:]} == {onnx.TensorProto.FLOAT, onnx.TensorProto.INT64}
        assert [output.name for output in graph.output] == result.outputs
        assert read_properties(result.out)["classes"] == result.classes
        assert str(ROOT).encode() not in result.out.read_bytes()


@each_runtime
def test_static_detector_matches_the_loaded_model(runtime, static_detector, trained, shapes):
    """The first two images fill the input, the third is padded, and the second batch is incomplete."""
    sizes = [(192, 128), (192, 128), (192, 100), (192, 128)]
    images = [Image.open(shapes.pool / f"000{index + 1}.jpg").resize(size) for index, size in enumerate(sizes)]
    run_graph = open_runtime(runtime, static_detector.out.read_bytes())
    properties = read_properties(static_detector.out)
    detect_objects = runpy.run_path(str(ROOT / "examples" / "onnx_static.py"))["detect_objects"]
    results = zip(detect_objects(run_graph, properties, images), cucssod.load(trained.run, **CPU)(images), strict=True)
    box_count = 0
    for (boxes, scores, labels), expected in results:
        assert (scores > 0).all() and (np.diff(scores) <= 0).all()
        # The two round differently when resizing, so detections with nearly equal scores may swap.
        for box, score, class_id in zip(expected.boxes, expected.scores, expected.class_ids, strict=True):
            is_match = (np.abs(boxes - box).max(axis=1) < 3) & (labels == class_id) & (np.abs(scores - score) < 0.05)
            assert is_match.sum() == 1
        assert (scores > 0.55).sum() <= len(expected)
        box_count += len(expected)
    assert box_count > 4
    padding = np.full(static_detector.input_shape, properties["input"]["padding_color"], np.uint8)
    assert not any(output.any() for output in run_graph(padding))


@each_runtime
def test_static_fp16_segmenter_matches_the_loaded_model(runtime, static_segmenter, segmenter, shapes):
    batch = np.stack([Image.open(shapes.pool / name).resize((130, 75)) for name in ("0001.jpg", "0002.jpg")])
    outputs = open_runtime(runtime, static_segmenter.out.read_bytes())(batch)
    for mask, confidence, expected in zip(*outputs, cucssod.load(segmenter.run, **CPU)(batch), strict=True):
        assert len(expected.class_ids) > 1 and (mask == expected.mask).mean() > 0.995
        assert np.abs(confidence - expected.confidence).mean() < 0.003
    assert static_segmenter.out.stat().st_size < 0.7 * (segmenter.run / "model.safetensors").stat().st_size


class SingleImageModule(nn.Module):
    """Returns the whole image as a box for each channel that is brighter than the mean color."""

    def forward(self, batch, size):
        labels = (batch[0].mean((1, 2)) > 0).nonzero()[:, 0]
        scores = 1 / (1 + labels)
        return torch.cat([0 * size, size], 1) * torch.ones_like(scores)[:, None], scores, labels


@each_runtime
@pytest.mark.slow
def test_export_module_for_one_image_is_batched_and_padded(runtime):
    detector, metadata = load_detector(STORED_RUN / "model.safetensors")
    detector.build_export_module = SingleImageModule
    run_graph = open_runtime(runtime, encode_onnx(detector, metadata, StaticShape(3, 64, 96)))
    colors = np.array([[255, 0, 255], [0, 0, 0], [0, 255, 0]], np.uint8)
    boxes, scores, labels, counts = run_graph(np.tile(colors[:, None, None], (1, 64, 96, 1)))
    assert counts.tolist() == [2, 0, 1] and labels[:, :2].tolist() == [[0, 2], [0, 0], [1, 0]]
    assert boxes.shape == (3, metadata.model.detections.limit, 4)
    np.testing.assert_allclose(boxes[scores > 0], [[0, 0, 96, 64]] * 3, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--size", "480x"], "HEIGHTxWIDTH"),
        (["--size", "3x480x640"], "HEIGHTxWIDTH"),
        (["--size", "8x640"], "at least 32"),
        (["--batch", "0"], "--batch 0"),
        (["--size", "20000x20000", "--batch", "2"], "exceeds"),
    ],
)
def test_export_refuses_invalid_shapes(options, message, cli, tmp_path):
    result = cli("export", STORED_RUN, "--out", tmp_path / "model.onnx", *options)
    assert result.exit_code == 2 and message in result.stderr and not list(tmp_path.iterdir())
