"""Compare the adapter for pretrained detectors with transformers itself. Both checks use the CPU and fp32.

python examples/benchmarks/pretrained.py predictions IMAGES   # the differences in boxes and scores on 20 images
python examples/benchmarks/pretrained.py step                 # the CPU time of a training step
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

import cucssod
from cucssod.engine.device import open_device_context
from cucssod.engine.optimizer import OptimizerWrapper
from cucssod.engine.stage import Losses, Update
from cucssod.models.transformers.loss import build_library_labels, normalize_targets
from cucssod.ops.boxes import Boxes
from cucssod.runs.initialization import initialize_pretrained_detector
from cucssod.structures import ImageBatch, Targets

MIN_SCORE, CLASS_COUNT, BOXES_PER_IMAGE = 0.5, 5, 7


def compare_predictions(model: str, image_directory: Path, image_count: int) -> None:
    network = transformers.AutoModelForObjectDetection.from_pretrained(model).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(model)
    paths = sorted(image_directory.iterdir())[:image_count]
    with tempfile.TemporaryDirectory() as directory:
        (links := Path(directory, "images")).mkdir()
        for path in paths:
            (links / path.name).symlink_to(path.resolve())
        options = {"min_score": MIN_SCORE, "draw": False, "device": "cpu", "precision": "fp32"}
        coco = json.loads(
            cucssod.predict(f"hf:{model}", links, out=Path(directory, "out"), **options).predictions.read_text()
        )
    image_ids = {Path(image["file_name"]).name: image["id"] for image in coco["images"]}
    score_errors, box_errors = [], []
    for path in paths:
        image = Image.open(path).convert("RGB")
        with torch.no_grad():
            outputs = network(**processor(image, return_tensors="pt"))
        (expected,) = processor.post_process_object_detection(outputs, MIN_SCORE, [image.size[::-1]])
        actual = [box for box in coco["annotations"] if box["image_id"] == image_ids[path.name]]
        assert sorted(box["category_id"] for box in actual) == sorted(expected["labels"].tolist()), path
        for box in actual:
            x, y, width, height = box["bbox"]
            distances = np.abs(expected["boxes"].numpy().clip(0, 2 * image.size) - [x, y, x + width, y + height]).max(1)
            box_errors.append(distances.min())
            score_errors.append(abs(box["score"] - float(expected["scores"][distances.argmin()])))
    print(
        f"{len(box_errors)} boxes on {len(paths)} images, with equal classes. The largest differences are "
        f"{max(score_errors):.2g} in a score and {max(box_errors):.2g} pixels in a coordinate."
    )


def compare_step_times(model: str, size: int, batch_size: int, repeat_count: int) -> None:
    """Time both steps in turn. The adapter's batch has class weights, as a batch of pseudo-labels does."""
    settings = cucssod.config(preset="cpu", settings={"model.transformers.name": model})
    student = initialize_pretrained_detector(settings.model, list(map(str, range(CLASS_COUNT))), None, None).train()
    network = transformers.AutoModelForObjectDetection.from_pretrained(
        model, num_labels=CLASS_COUNT, ignore_mismatched_sizes=True
    ).train()
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(student.network.get_parameter(name).requires_grad)
    images = ImageBatch.from_images(list(torch.randint(256, (batch_size, 3, size, size), dtype=torch.uint8)))
    corners, shape = size / 2 * torch.rand(batch_size, BOXES_PER_IMAGE, 2), (batch_size, BOXES_PER_IMAGE)
    boxes = Boxes(
        torch.cat([corners, corners + size / 4], 2), torch.randint(CLASS_COUNT, shape), torch.ones(shape).bool()
    )
    targets = Targets.from_boxes(boxes, torch.rand(shape))
    pixels, labels = (
        torch.randn(batch_size, 3, size, size),
        build_library_labels(normalize_targets(targets, images.sizes)),
    )
    optimizer = torch.optim.AdamW([weight for weight in network.parameters() if weight.requires_grad], 1e-5, fused=True)

    def run_library_step() -> None:
        network(pixel_values=pixels, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), settings.optimizer.max_gradient_norm)
        optimizer.step()
        optimizer.zero_grad()

    with open_device_context("cpu", "fp32") as hardware:
        update = Update(student, lambda batch: Losses(student.compute_losses(student(images, targets), targets)))
        wrapper = OptimizerWrapper(update, settings.optimizer, hardware)
        steps = {"transformers": run_library_step, "cucssod": lambda: wrapper.step({}, 1e-5)}
        seconds = {name: [] for name in steps}
        for _ in range(1 + repeat_count):
            for name, run_step in steps.items():
                start_time = time.process_time()
                run_step()
                seconds[name].append(time.process_time() - start_time)
    library, adapter = (statistics.median(times[1:]) for times in seconds.values())
    print(f"CPU seconds per step: transformers {library:.3f}, cucssod {adapter:.3f} ({adapter / library - 1:+.0%}).")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=["predictions", "step"])
    parser.add_argument("images", type=Path, nargs="?")
    parser.add_argument("--model", default="facebook/detr-resnet-50")
    parser.add_argument("--image-count", type=int, default=20)
    parser.add_argument("--size", type=int, default=320)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.check == "predictions":
        compare_predictions(arguments.model, arguments.images, arguments.image_count)
    else:
        compare_step_times(arguments.model, arguments.size, arguments.batch, arguments.repeats)
