"""Detect objects in images of any size with a static export. It needs neither cucssod nor torch.

cucssod export RUN --out model.onnx --size 480x640 --batch 4
python onnx_static.py model.onnx a.jpg b.jpg
"""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import batched

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

MIN_SCORE = 0.5


def detect_objects(
    run_graph: Callable[[np.ndarray], list[np.ndarray]], metadata: dict, images: Iterable[Image.Image]
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield the boxes, scores and labels of each of `images`, which are RGB. `run_graph` may use any runtime."""
    batch_size, height, width, _ = shape = metadata["input"]["shape"]
    for batch_images in batched(images, batch_size, strict=False):
        batch, scales = np.full(shape, metadata["input"]["padding_color"], np.uint8), []
        for pixels, image in zip(batch, batch_images, strict=False):
            zoom = min(width / image.width, height / image.height)
            resized = image.resize([max(1, round(side * zoom)) for side in image.size], Image.Resampling.BILINEAR)
            pixels[: resized.height, : resized.width] = resized
            scales.append(np.tile(np.divide(image.size, resized.size), 2))
        for scale, boxes, scores, labels, count in zip(scales, *run_graph(batch), strict=False):
            yield boxes[:count] * scale, scores[:count], labels[:count]


def main() -> None:
    session, paths = onnxruntime.InferenceSession(sys.argv[1]), sys.argv[2:]
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["cucssod"])
    images = (ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in paths)
    results = detect_objects(lambda batch: session.run(None, {"images": batch}), metadata, images)
    for path, result in zip(paths, results, strict=True):
        for box, score, label in zip(*result, strict=True):
            if score > MIN_SCORE:
                print(path, *box.round(1), f"{score:.3f}", metadata["classes"][label])


if __name__ == "__main__":
    main()
