"""Rewrites of an ONNX graph: antialiased resizing in basic operators, and mixed precision."""

import numpy as np
import onnx
import onnx.inliner
import onnx.parser
from onnx import TensorProto, helper, numpy_helper

OPSET = 18
FUNCTION_DOMAIN = "cucssod"
# The nodes that compute `kernel` from `distance`, for each mode of Resize. They are the kernels of torch and Pillow.
KERNEL_NODES = {
    "linear": """
        radius = Identity (one)
        ramp = Sub (one, distance)
        kernel = Relu (ramp)
    """,
    # Keys' kernel (a = -1/2) is u^2 (u - 1) / 2 + v^2 (1 - 2 v), with u = relu(2 - distance), v = relu(1 - distance).
    "cubic": """
        radius = Identity (two)
        outer_ramp = Sub (two, distance)
        u = Relu (outer_ramp)
        inner_ramp = Sub (one, distance)
        v = Relu (inner_ramp)
        u_minus_one = Sub (u, one)
        outer_factor = Mul (u_minus_one, half)
        u_squared = Mul (u, u)
        outer_term = Mul (u_squared, outer_factor)
        two_v = Mul (two, v)
        inner_factor = Sub (one, two_v)
        v_squared = Mul (v, v)
        inner_term = Mul (v_squared, inner_factor)
        kernel = Add (outer_term, inner_term)
    """,
}
# This resizes the first axis of `values` [L, A, B, C] to `length` [1], and swaps the first two axes. Each output is a
# weighted sum of T gathered rows, so the cost is linear in the input.
RESIZE_AXIS_FUNCTION = """
resize_axis_{mode} (values, length) => (swapped) {{
    zero = Constant <value_float = 0.0> ()
    half = Constant <value_float = 0.5> ()
    one = Constant <value_float = 1.0> ()
    two = Constant <value_float = 2.0> ()
    axis_1 = Constant <value_ints = [1]> ()
    input_shape = Shape <end = 1> (values)
    input_length = Squeeze (input_shape)
    input_side = Cast <to = 1> (input_length)
    output_length = Squeeze (length)
    output_side = Cast <to = 1> (output_length)
    ratio = Div (input_side, output_side)
    stretch = Max (ratio, one)
    {radius_node}
    support = Mul (radius, stretch)
    diameter = Mul (two, support)
    tap_count = Ceil (diameter)
    tap_offsets = Range (zero, tap_count, one)
    output_centers = Range (half, output_side, one)
    center_vector = Mul (output_centers, ratio)
    centers = Unsqueeze (center_vector, axis_1)
    starts = Sub (centers, support)
    shifted_starts = Add (starts, half)
    first_taps = Floor (shifted_starts)
    taps = Add (first_taps, tap_offsets)
    tap_centers = Add (taps, half)
    offsets = Sub (tap_centers, centers)
    scaled_offsets = Div (offsets, stretch)
    distance = Abs (scaled_offsets)
    {kernel_nodes}
    last_tap = Sub (input_side, one)
    upper_clipped_taps = Min (taps, last_tap)
    clipped_taps = Max (upper_clipped_taps, zero)
    is_inside = Equal (taps, clipped_taps)
    inside_kernel = Where (is_inside, kernel, zero)
    kernel_sums = ReduceSum (inside_kernel, axis_1)
    weights = Div (inside_kernel, kernel_sums)
    weight_rows = Unsqueeze (weights, axis_1)
    tap_indices = Cast <to = 7> (clipped_taps)
    rows = Flatten (values)
    gathered_rows = Gather (rows, tap_indices)
    resized_rows = MatMul (weight_rows, gathered_rows)
    row_shape = Shape <start = 1> (values)
    output_shape = Concat <axis = 0> (length, row_shape)
    resized = Reshape (resized_rows, output_shape)
    swapped = Transpose <perm = [1, 0, 2, 3]> (resized)
}}
"""
RESIZE_FUNCTION = """
resize_{mode} (maps, shape) => (resized_maps) {{
    height_index = Constant <value_ints = [2]> ()
    width_index = Constant <value_ints = [3]> ()
    height = Gather (shape, height_index)
    width = Gather (shape, width_index)
    rows_first = Transpose <perm = [2, 3, 0, 1]> (maps)
    columns_first = {domain}.resize_axis_{mode} (rows_first, height)
    resized = {domain}.resize_axis_{mode} (columns_first, width)
    resized_maps = Transpose <perm = [2, 3, 0, 1]> (resized)
}}
"""
FUNCTION_HEADER = f'<domain: "{FUNCTION_DOMAIN}", opset_import: ["": {OPSET}, "{FUNCTION_DOMAIN}": 1]>'

FP16_OPERATORS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
# These run in fp16 if their computed inputs already are fp16, which avoids casts between the operators above.
FP16_PROPAGATING_OPERATORS = {
    "Add", "Clip", "Concat", "Flatten", "Gather", "HardSigmoid", "HardSwish", "MaxPool", "Mul", "Relu", "Reshape",
    "Sigmoid", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze",
}  # fmt: skip


def expand_antialiased_resizes(model: onnx.ModelProto) -> onnx.ModelProto:
    """Replace each antialiased Resize of [B, C, H, W] by gathers and products.

    OpenVINO ignores the attribute `antialias`, and TensorRT refuses it.
    """
    for node in model.graph.node:
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        if node.op_type == "Resize" and attributes.get("antialias"):
            maps, _, _, shape = node.input
            function_name = f"resize_{attributes['mode'].decode()}"
            node.CopyFrom(helper.make_node(function_name, [maps, shape], list(node.output), domain=FUNCTION_DOMAIN))
    for mode, nodes in KERNEL_NODES.items():
        radius_node, kernel_nodes = nodes.strip().split("\n", 1)
        for template in (RESIZE_AXIS_FUNCTION, RESIZE_FUNCTION):
            text = template.format(
                mode=mode, domain=FUNCTION_DOMAIN, radius_node=radius_node, kernel_nodes=kernel_nodes
            )
            model.functions.append(onnx.parser.parse_function(FUNCTION_HEADER + text))
    model.opset_import.append(helper.make_opsetid(FUNCTION_DOMAIN, 1))
    model = onnx.inliner.inline_local_functions(model)
    del model.opset_import[1:]
    return model


def convert_to_fp16(model: onnx.ModelProto) -> None:
    """Store the weights of convolutions and matrix products in fp16, and run those in fp16, as autocast does.

    Normalization, softmax and box coordinates stay fp32, as do the inputs and outputs. `model` needs its value_info.
    """
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    values = (*graph.input, *graph.value_info, *graph.output)
    float_names = {value.name for value in values if value.type.tensor_type.elem_type == TensorProto.FLOAT}
    float_names |= {name for name, tensor in constants.items() if tensor.data_type == TensorProto.FLOAT}
    computed_in_fp16: set[str] = set()
    cast_names: set[str] = set()
    nodes: list[onnx.NodeProto] = []

    def cast_value(name: str, to_fp16: bool) -> str:
        """Return the name of the value `name` in the requested type, and add the cast if it is the first use."""
        output_name = f"{name}/fp16" if to_fp16 else name
        if name in float_names and to_fp16 != (name in computed_in_fp16) and name not in cast_names:
            cast_names.add(name)
            if name in constants:
                array = numpy_helper.to_array(constants[name]).astype(np.float16)
                graph.initializer.append(numpy_helper.from_array(array, output_name))
            elif to_fp16:
                nodes.append(helper.make_node("Cast", [name], [output_name], to=TensorProto.FLOAT16))
            else:
                nodes.append(helper.make_node("Cast", [f"{name}/fp16"], [name], to=TensorProto.FLOAT))
        return output_name if name in float_names else name

    def is_in_fp16_range(name: str) -> bool:
        return bool((np.abs(numpy_helper.to_array(constants[name])) <= np.finfo(np.float16).max).all())

    for node in graph.node:
        float_inputs = float_names.intersection(node.input)
        computed_inputs = float_inputs.difference(constants)
        propagates = node.op_type in FP16_PROPAGATING_OPERATORS and computed_inputs <= computed_in_fp16
        is_fp16 = bool(computed_inputs) and (node.op_type in FP16_OPERATORS or propagates)
        is_fp16 = is_fp16 and all(map(is_in_fp16_range, float_inputs - computed_inputs))
        node.input[:] = [cast_value(name, is_fp16) for name in node.input]
        if is_fp16:
            computed_in_fp16.update(node.output)
            float_names.update(node.output)
            node.output[:] = [f"{name}/fp16" for name in node.output]
        nodes.append(node)
    for output in graph.output:
        cast_value(output.name, to_fp16=False)

    used_names = {name for node in nodes for name in node.input}
    initializers = [tensor for tensor in graph.initializer if tensor.name in used_names]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, initializers))
