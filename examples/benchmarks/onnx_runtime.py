"""Export a detector, and print the mAP and speed of its graphs in ONNX Runtime and OpenVINO beside those of cucssod.

python onnx_runtime.py RUN VAL.json --out DIR [--size HxW] [--batch N] [--graph "static fp32"]
"""

import argparse
import json
import runpy
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import onnxruntime
import openvino
import torch
from common import print_table
from PIL import Image

import cucssod

GRAPHS = ["dynamic fp32", "static fp32", "static fp16"]
detect_with_static_graph = runpy.run_path(str(Path(__file__).parents[1] / "onnx_static.py"))["detect_objects"]


def open_runtimes(path: Path) -> tuple[dict[str, Callable], dict]:
    """Return a function per runtime from the input array to the outputs, and the metadata of the file."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options)
    # On some CPUs OpenVINO would choose bf16 for all operators, which rounds box coordinates.
    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled_model = openvino.Core().compile_model(path, "CPU", config)
    runtimes = {
        "ONNX Runtime": lambda pixels: session.run(None, {session.get_inputs()[0].name: pixels}),
        "OpenVINO": lambda pixels: compiled_model(pixels).to_tuple(),
    }
    return runtimes, json.loads(session.get_modelmeta().custom_metadata_map["cucssod"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("val", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--size", help="of the static graphs; by default a square of the model's size")
    parser.add_argument("--batch", type=int, default=1, help="of the static graphs")
    parser.add_argument("--graph", choices=GRAPHS, action="append", help="repeatable; by default all")
    arguments = parser.parse_args()
    ground_truth = json.loads(arguments.val.read_text())
    category_ids = {category["name"]: category["id"] for category in ground_truth["categories"]}
    images = [Image.open(arguments.val.parent / image["file_name"]).convert("RGB") for image in ground_truth["images"]]
    model = cucssod.load(arguments.run, device="cpu", precision="fp32")

    def score_detections(detections: Iterable[tuple[np.ndarray, ...]]) -> list[str]:
        """Consume and time `detections`, which yields the boxes, scores and labels of each image."""
        start_time = time.perf_counter()
        detections = list(detections)
        milliseconds = 1000 * (time.perf_counter() - start_time) / len(images)
        results = [
            {
                "image_id": image["id"],
                "category_id": category_ids[model.classes[label]],
                "bbox": [x0, y0, x1 - x0, y1 - y0],
                "score": score,
            }
            for image, (boxes, scores, labels) in zip(ground_truth["images"], detections, strict=True)
            for (x0, y0, x1, y1), score, label in zip(boxes.tolist(), scores.tolist(), labels, strict=True)
        ]
        (results_path := arguments.out / "results.json").write_text(json.dumps(results))
        return [f"{100 * cucssod.evaluate(results_path, arguments.val).map:.2f}", f"{milliseconds:.1f}"]

    start_time = time.perf_counter()
    reference_map = cucssod.evaluate(arguments.run, arguments.val, device="cpu", precision="fp32").map
    milliseconds = 1000 * (time.perf_counter() - start_time) / len(images)
    rows = [["cucssod eval", "fp32", f"{100 * reference_map:.2f}", f"{milliseconds:.1f}"]]
    for graph in arguments.graph or GRAPHS:
        kind, precision = graph.split()
        options = {"size": arguments.size, "batch": arguments.batch} if kind == "static" else {}
        path = arguments.out / f"{kind}-{precision}.onnx"
        cucssod.export(arguments.run, out=path, precision=precision, overwrite=True, **options)
        runtimes, metadata = open_runtimes(path)
        for runtime, run_graph in runtimes.items():
            if kind == "static":
                detections = detect_with_static_graph(run_graph, metadata, images)
            else:
                detections = (run_graph(np.asarray(image))[:3] for image in images)
            rows.append([runtime, graph, *score_detections(detections)])
    print_table(["Runtime", "Graph", "mAP", "Milliseconds per image"], rows)


if __name__ == "__main__":
    main()
