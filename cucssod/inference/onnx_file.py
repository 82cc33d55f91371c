"""Encoding a model as one ONNX graph from uint8 pixels to boxes or masks.

A graph has three parts: preprocessing, the traced network, and postprocessing. A dynamic graph takes one image of any
size. A static graph takes a batch of one size, and has fixed shapes and only operators that TensorRT supports.
"""

import json
import logging
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx.compose
import onnx.parser
import onnxscript.optimizer
import torch
from onnxscript import opset18
from onnxscript.function_libs.torch_lib.ops.core import aten_all
from torch import nn

from cucssod.inference.model_file import DetectorMetadata, SegmenterMetadata
from cucssod.inference.onnx_passes import OPSET, convert_to_fp16, expand_antialiased_resizes
from cucssod.loading.settings import ViewSettings
from cucssod.models.base import Detector
from cucssod.models.export import BatchedExportModule, ExportableSegmenter, PerImageLoop
from cucssod.models.transformers.model import TransformersDetector

FORMAT_VERSION, IR_VERSION = 1, 10
TENSORRT_MAX_TOP_K = 3839
MAX_FOLDED_VALUES = 2**24  # constants up to this size, such as anchors and position embeddings, are precomputed

# Both kinds of preprocessing resize and normalize as the loader and the backbone do.
NORMALIZE_NODES = """
    levels = Round (resized)
    centered = Sub (levels, mean)
    normalized = Div (centered, std)
    batch = Pad (normalized, pads)
"""
RESIZE_NODE = 'resized = Resize <mode = "linear", antialias = 1, exclude_outside = 1> (pixels, "", "", resized_shape)'
# The resized height and width for each value of views.resize. `limits` has the maximum long and short side.
FIT_NODES = {
    "round": """
        long_short = Concat <axis = 0> (long, short)
        zooms = Div (limits, long_short)
        zoom = ReduceMin (zooms)
        zoomed = Mul (sides, zoom)
        rounded = Round (zoomed)
    """,
    "floor": """
        max_long, max_short = Split <num_outputs = 2> (limits)
        product = Mul (max_long, short)
        short_at_max_long = Div (product, long)
        resized_short = Min (max_short, short_at_max_long)
        products = Mul (resized_short, sides)
        zoomed = Div (products, short)
        truncated = Floor (zoomed)
        rounded_short = Round (resized_short)
        is_long = Greater (sides, short)
        rounded = Where (is_long, truncated, rounded_short)
    """,
    "square": """
        side = ReduceMin (limits)
        rounded = Concat <axis = 0> (side, side)
    """,
}
DYNAMIC_PREPROCESS_GRAPH = """
preprocess (uint8[height, width, 3] image)
    => (float[1, 3, ?, ?] batch, float[1, 2] sizes, float[4] scale, int64[2] shape, int64[2] fitted_shape) {{
    shape = Shape <end = 2> (image)
    sides = Cast <to = 11> (shape)
    long = ReduceMax (sides)
    short = ReduceMin (sides)
    {fit_nodes}
    fitted = Max (rounded, one)
    fitted_shape = Cast <to = 7> (fitted)
    float_image = Cast <to = 1> (image)
    images = Unsqueeze (float_image, zero)
    pixels = Transpose <perm = [0, 3, 1, 2]> (images)
    resized_shape = Concat <axis = 0> (leading, fitted_shape)
    {resize_node}
    negative = Neg (fitted_shape)
    padding = Mod (negative, multiple)
    pads = Concat <axis = 0> (no_pads, padding)
    {normalize_nodes}
    fitted_float = Cast <to = 1> (fitted)
    sizes = Gather (fitted_float, width_height)
    ratio = Div (sides, fitted)
    ratio_float = Cast <to = 1> (ratio)
    scale = Gather (ratio_float, corners)
}}
"""
# The size of an image ends at its last column and row that differ from `padding_color`. The indices count from 1.
STATIC_PREPROCESS_GRAPH = """
preprocess (uint8[{batch_size}, {height}, {width}, 3] images) => (float[?, 3, ?, ?] batch, float[?, 2] sizes) {{
    float_images = Cast <to = 1> (images)
    pixels = Transpose <perm = [0, 3, 1, 2]> (float_images)
    {resize_node}
    {normalize_nodes}
    differences = Sub (pixels, padding_color)
    distances = Abs (differences)
    column_distances = ReduceMax <keepdims = 0> (distances, column_axes)
    is_image_column = Sign (column_distances)
    image_column_ends = Mul (is_image_column, column_ends)
    widths = ReduceMax (image_column_ends, last_axis)
    row_distances = ReduceMax <keepdims = 0> (distances, row_axes)
    is_image_row = Sign (row_distances)
    image_row_ends = Mul (is_image_row, row_ends)
    heights = ReduceMax (image_row_ends, last_axis)
    sizes = Concat <axis = 1> (widths, heights)
}}
"""
# The valid rows precede the padding, whose score is 0.
DYNAMIC_BOX_GRAPH = """
postprocess (float[1, ?, 4] padded_xyxy, float[1, ?] padded_scores, int64[1, ?] padded_labels, float[4] box_scale)
    => (float[count, 4] boxes, float[count] scores, int64[count] labels, string[count] names) {
    all_scores = Squeeze (padded_scores, first)
    is_valid = Greater (all_scores, padding_score)
    valid_flags = Cast <to = 7> (is_valid)
    valid_count = ReduceSum (valid_flags)
    scores = Slice (all_scores, first, valid_count)
    all_labels = Squeeze (padded_labels, first)
    labels = Slice (all_labels, first, valid_count)
    all_xyxy = Squeeze (padded_xyxy, first)
    xyxy = Slice (all_xyxy, first, valid_count)
    boxes = Mul (xyxy, box_scale)
    names = Gather (classes, labels)
}
"""
STATIC_BOX_GRAPH = """
postprocess (float[?, ?, 4] padded_xyxy, float[?, ?] padded_scores, int64[?, ?] padded_labels)
    => (float[{batch_size}, {limit}, 4] boxes, float[{batch_size}, {limit}] scores,
        int64[{batch_size}, {limit}] labels, int64[{batch_size}] counts) {{
    scores = Identity (padded_scores)
    valid_weights = Sign (padded_scores)
    valid_flags = Cast <to = 7> (valid_weights)
    counts = ReduceSum <keepdims = 0> (valid_flags, row_axis)
    labels = Mul (padded_labels, valid_flags)
    box_weights = Unsqueeze (valid_weights, coordinate_axis)
    xyxy = Mul (padded_xyxy, box_weights)
    boxes = Mul (xyxy, box_scale)
}}
"""
# These post-process the probabilities as inference/segmentation.py does.
MASK_NODES = """
    unpadded = Slice (padded_probabilities, starts, ends, spatial_axes)
    mask_shape = Concat <axis = 0> (batch_and_classes, mask_sides)
    probabilities = Resize <mode = "linear"> (unpadded, "", "", mask_shape)
"""
DYNAMIC_MASK_GRAPH = f"""
postprocess (float[1, ?, ?, ?] padded_probabilities, int64[2] ends, int64[2] mask_sides)
    => (int64[height, width] mask, float[height, width] confidence) {{
    {MASK_NODES}
    image_probabilities = Squeeze (probabilities, class_axis)
    mask = ArgMax <axis = 0, keepdims = 0> (image_probabilities)
    confidence = ReduceMax <keepdims = 0> (image_probabilities, class_axis)
}}
"""
STATIC_MASK_GRAPH = """
postprocess (float[?, ?, ?, ?] padded_probabilities)
    => (int64[{batch_size}, {height}, {width}] mask, float[{batch_size}, {height}, {width}] confidence) {{
    {mask_nodes}
    mask = ArgMax <axis = 1, keepdims = 0> (probabilities)
    confidence = ReduceMax <keepdims = 0> (probabilities, class_axis)
}}
"""
NETWORK_OUTPUTS = {
    "detection": ["padded_xyxy", "padded_scores", "padded_labels"],
    "segmentation": ["padded_probabilities"],
}


@dataclass(frozen=True)
class StaticShape:
    """The input shape of a static graph."""

    batch_size: int
    height: int
    width: int


def get_output_names(task: str, is_static: bool) -> list[str]:
    if task == "segmentation":
        return ["mask", "confidence"]
    return ["boxes", "scores", "labels", "counts" if is_static else "names"]


def encode_onnx(
    model: Any, metadata: DetectorMetadata | SegmenterMetadata, shape: StaticShape | None = None, fp16: bool = False
) -> bytes:
    """Return the ONNX file of `model`. It is static if `shape` is given."""
    properties: dict[str, object] = {"format": FORMAT_VERSION, "task": metadata.task, "classes": metadata.class_names}
    properties |= {"role": metadata.role, "size": metadata.views.size, "precision": "fp16" if fp16 else "fp32"}
    if isinstance(metadata, DetectorMetadata):
        properties["category_ids"] = [category.id for category in metadata.classes]
        properties["nms_iou"] = metadata.model.detections.nms_iou
        properties |= {"tile": metadata.views.tile, "largest_box": metadata.views.largest_box}
    if shape:
        graph = _build_static_graph(model, metadata, shape, fp16)
        properties["input"] = _describe_static_input(model, shape)
    else:
        graph = _build_dynamic_graph(model, metadata, fp16)
    graph.producer_name, graph.graph.name = "cucssod", metadata.task
    # The exporter records the absolute paths of the source files.
    for part in (graph.graph, *graph.graph.node, *graph.graph.value_info, *graph.graph.input, *graph.graph.output):
        part.ClearField("metadata_props")
    onnx.helper.set_model_props(graph, {"cucssod": json.dumps(properties)})
    return graph.SerializeToString()


def _describe_static_input(model: Any, shape: StaticShape) -> dict[str, object]:
    color = _get_padding_color(model)
    return {
        "shape": [shape.batch_size, shape.height, shape.width, 3],
        "padding_color": color,
        "preprocessing": (
            "Give upright RGB pixels as uint8 [batch, height, width, 3], and do not normalize them. Resize an image of "
            f"another size to fit width {shape.width} and height {shape.height}, keeping its aspect ratio, with "
            f"antialiased bilinear interpolation. Pad it at the right and the bottom with the color {color}. "
            "The outputs are in the pixels of this input."
        ),
    }


def _get_padding_color(model: Any) -> list[int]:
    """Return the mean color, which normalization maps to the 0 that pads the images in training."""
    return _get_normalization_constants(model)["mean"].round().astype(int).ravel().tolist()


def _get_view_settings(metadata: DetectorMetadata | SegmenterMetadata) -> ViewSettings:
    return metadata.views if isinstance(metadata, DetectorMetadata) else metadata.views.to_view_settings()


def _get_normalization_constants(model: Any) -> dict[str, np.ndarray]:
    mean, std = (
        model.get_pixel_statistics() if isinstance(model, Detector) else (model.backbone.mean, model.backbone.std)
    )
    return {"mean": mean.view(3, 1, 1).numpy(), "std": std.view(3, 1, 1).numpy()}


def _build_dynamic_graph(model: Any, metadata: DetectorMetadata | SegmenterMetadata, fp16: bool) -> onnx.ModelProto:
    views, multiple, side = (
        _get_view_settings(metadata),
        model.size_divisibility,
        metadata.tile_size or metadata.views.size,
    )
    dynamic_axes: dict[int, Any] | None
    if views.resize == "square" or (isinstance(model, TransformersDetector) and model.pads_to_square):
        sides = np.array(side, np.int64)
        multiple = int(sides.min() if views.resize == "square" else sides.max())  # the network's only input size
        example_shape, dynamic_axes = StaticShape(1, multiple, multiple), None
    elif multiple == 1:
        example_shape, dynamic_axes = StaticShape(1, 161, 227), dict.fromkeys([2, 3], torch.export.Dim.DYNAMIC)
    else:
        height, width = (multiple * torch.export.Dim(name, min=1, max=2048) for name in ("rows", "columns"))
        example_shape, dynamic_axes = StaticShape(1, 5 * multiple, 7 * multiple), {2: height, 3: width}
    nodes = {"fit_nodes": FIT_NODES[views.resize], "resize_node": RESIZE_NODE, "normalize_nodes": NORMALIZE_NODES}
    preprocess = _parse_graph(
        DYNAMIC_PREPROCESS_GRAPH.format(**nodes),
        limits=np.array(side if isinstance(side, tuple) else (side, side), np.float64),
        one=np.array(1.0),
        zero=[0],
        leading=[1, 3],
        multiple=multiple,
        no_pads=[0] * 6,
        width_height=[[1, 0]],
        corners=[1, 0, 1, 0],
        **_get_normalization_constants(model),
    )
    if isinstance(metadata, DetectorMetadata):
        classes = np.array(metadata.class_names, object)
        postprocess = _parse_graph(
            DYNAMIC_BOX_GRAPH, first=[0], padding_score=np.zeros((), np.float32), classes=classes
        )
        links = [("scale", "box_scale")]
    else:
        postprocess = _parse_graph(DYNAMIC_MASK_GRAPH, class_axis=[0], **_get_mask_constants(metadata, 1))
        links = [("fitted_shape", "ends"), ("shape", "mask_sides")]
    network = _export_network(_build_network(model, metadata), metadata.task, example_shape, dynamic_axes, fp16)
    return _merge_graphs(preprocess, network, postprocess, links)


def _build_static_graph(
    model: Any, metadata: DetectorMetadata | SegmenterMetadata, shape: StaticShape, fp16: bool
) -> onnx.ModelProto:
    width, height = _get_view_settings(metadata).get_resized_shape(shape.width, shape.height)
    row_padding, column_padding = (-side % model.size_divisibility for side in (height, width))
    module = _build_network(model, metadata)
    if isinstance(module, BatchedExportModule):
        module.max_top_k = TENSORRT_MAX_TOP_K
    padded_shape = StaticShape(shape.batch_size, height + row_padding, width + column_padding)
    network = _export_network(module, metadata.task, padded_shape, None, fp16)

    resize_node = "resized = Identity (pixels)" if (height, width) == (shape.height, shape.width) else RESIZE_NODE
    preprocess = _parse_graph(
        STATIC_PREPROCESS_GRAPH.format(**vars(shape), resize_node=resize_node, normalize_nodes=NORMALIZE_NODES),
        resized_shape=[shape.batch_size, 3, height, width],
        pads=[0] * 6 + [row_padding, column_padding],
        padding_color=np.array(_get_padding_color(model), np.float32).reshape(3, 1, 1),
        column_axes=[1, 2],
        row_axes=[1, 3],
        last_axis=[1],
        column_ends=np.linspace(0, width, shape.width + 1, dtype=np.float32)[1:],
        row_ends=np.linspace(0, height, shape.height + 1, dtype=np.float32)[1:],
        **_get_normalization_constants(model),
    )
    if isinstance(metadata, DetectorMetadata):
        limit = network.graph.output[0].type.tensor_type.shape.dim[1].dim_value
        box_scale = np.array([shape.width / width, shape.height / height] * 2, np.float32)
        text = STATIC_BOX_GRAPH.format(**vars(shape), limit=limit)
        postprocess = _parse_graph(text, row_axis=[1], coordinate_axis=[2], box_scale=box_scale)
    else:
        postprocess = _parse_graph(
            STATIC_MASK_GRAPH.format(**vars(shape), mask_nodes=MASK_NODES),
            class_axis=[1],
            ends=[height, width],
            mask_sides=[shape.height, shape.width],
            **_get_mask_constants(metadata, shape.batch_size),
        )
    graph = _merge_graphs(preprocess, network, postprocess, [])
    return onnxscript.optimizer.optimize(graph, input_size_limit=MAX_FOLDED_VALUES, output_size_limit=MAX_FOLDED_VALUES)


def _get_mask_constants(metadata: SegmenterMetadata, batch_size: int) -> dict[str, list[int]]:
    return {"starts": [0, 0], "spatial_axes": [2, 3], "batch_and_classes": [batch_size, len(metadata.classes)]}


def _parse_graph(text: str, **constants: np.ndarray | list | int) -> onnx.ModelProto:
    """Parse a graph in ONNX's textual syntax. Those of `constants` that are not arrays become int64."""
    model = onnx.parser.parse_model(f'<ir_version: {IR_VERSION}, opset_import: ["": {OPSET}]>' + text)
    for name, value in constants.items():
        array = value if isinstance(value, np.ndarray) else np.array(value, np.int64)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def _merge_graphs(
    preprocess: onnx.ModelProto, network: onnx.ModelProto, postprocess: onnx.ModelProto, links: list[tuple[str, str]]
) -> onnx.ModelProto:
    """Chain the three parts. `links` pairs further outputs of `preprocess` with inputs of `postprocess`."""
    network = onnx.compose.add_prefix(network, "network/")
    network.ir_version = IR_VERSION
    inputs = zip(preprocess.graph.output, network.graph.input, strict=False)
    merged = onnx.compose.merge_models(preprocess, network, [(source.name, target.name) for source, target in inputs])
    links = [*links, *((output.name, output.name.removeprefix("network/")) for output in network.graph.output)]
    merged = onnx.compose.merge_models(merged, postprocess, links)
    del merged.graph.output[: -len(postprocess.graph.output)]  # the unused outputs of `preprocess`
    del merged.opset_import[1:]  # merging repeats it
    return expand_antialiased_resizes(merged)


def _build_network(model: Any, metadata: DetectorMetadata | SegmenterMetadata) -> nn.Module:
    if isinstance(metadata, SegmenterMetadata):
        return ExportableSegmenter(model)
    module = model.build_export_module()
    return module if isinstance(module, BatchedExportModule) else PerImageLoop(module, metadata.model.detections.limit)


def _export_network(
    network: nn.Module, task: str, shape: StaticShape, dynamic_axes: dict[int, Any] | None, fp16: bool
) -> onnx.ModelProto:
    """Export `network` with a normalized, padded batch of `shape` as the example."""
    inputs = [torch.zeros(shape.batch_size, 3, shape.height, shape.width)]
    if task == "detection":
        inputs.append(torch.tensor([[shape.width, shape.height]] * shape.batch_size, dtype=torch.float32))
    levels = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnxscript"))}
    try:
        for logger in levels:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                network.eval(),
                tuple(inputs),
                dynamo=True,
                dynamic_shapes=(dynamic_axes, None)[: len(inputs)] if dynamic_axes else None,
                output_names=NETWORK_OUTPUTS[task],
                opset_version=OPSET,
                custom_translation_table={
                    torch.ops.aten.nan_to_num.default: _translate_nan_to_num,
                    torch.ops.aten._is_all_true.default: aten_all,  # in transformers' runtime assertions
                },
                verbose=False,
            )
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
    assert program is not None
    model = program.model_proto
    if fp16:
        convert_to_fp16(model)
    return model


def _translate_nan_to_num(
    values: Any, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Any:
    """Translate `torch.nan_to_num` without IsNaN and IsInf, which give wrong values in OpenVINO's fused kernels."""
    largest = float(np.finfo(np.float32).max)
    bounds: Any = (-largest, largest)
    fills: Any = (nan or 0.0, -largest if neginf is None else neginf, largest if posinf is None else posinf)
    values = opset18.Where(opset18.Equal(values, values), values, fills[0])
    values = opset18.Where(opset18.Less(values, bounds[0]), fills[1], values)
    return opset18.Where(opset18.Greater(values, bounds[1]), fills[2], values)
