"""The runtimes that serve as oracles for exported models."""

import pytest


def open_runtime(runtime, content):
    """Return a function that runs the ONNX file with the bytes `content` on one input array."""
    module = pytest.importorskip(runtime)
    if runtime == "onnxruntime":
        session = module.InferenceSession(content)
        return lambda pixels: session.run(None, {session.get_inputs()[0].name: pixels})
    core = module.Core()
    model = core.compile_model(core.read_model(content), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda pixels: model(pixels).to_tuple()


each_runtime = pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
