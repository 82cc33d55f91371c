"""Small data and models that the tests share."""

import itertools
import json
import signal
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import cucssod
from cucssod.data.duplicates import Signatures
from cucssod.engine.run_directory import RunDirectory
from cucssod.engine.settings import ValidationSettings
from cucssod.loading.loader import TrainingBatches
from cucssod.methods import BUILT_IN
from cucssod.models.build import build_detector
from cucssod.ops.boxes import Boxes
from cucssod.runs import training_data
from cucssod.runs.holdout import separate_datasets
from cucssod.structures import ImageBatch

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the real data sets are not here")
TINY_CONFIG = ROOT / "tests" / "configs" / "detection.toml"
TINY = {"preset": "cpu", "config": TINY_CONFIG, "device": "cpu", "precision": "fp32"}
TINY_OPTIONS = ["--preset", "cpu", "--config", TINY_CONFIG, "--device", "cpu", "--precision", "fp32"]
SMALL_BATCH = {"batch.labeled": 2, "batch.unlabeled": 2}
# An untrained teacher has low scores, so these thresholds are low enough to accept its boxes.
LOW_THRESHOLD_SETTINGS = {
    "pseudo.class_share": 0,
    "pseudo.candidate_score": 0.1,
    "pseudo.class_score": 0.15,
    "pseudo.rpn_score": 0.15,
    "pseudo.max_jitter": 1,
}


def as_options(settings):
    return [part for key, value in settings.items() for part in ("--set", f"{key}={json.dumps(value)}")]


def create_random_boxes(*shape, side=100):
    corner = torch.rand(*shape, 2) * side * 0.7
    return torch.cat([corner, corner + 2 + torch.rand(*shape, 2) * side * 0.5], -1)


def as_boxes(xyxy, mask=None, labels=None):
    mask = torch.ones(xyxy.shape[:2], dtype=torch.bool) if mask is None else mask
    return Boxes(xyxy, torch.zeros(xyxy.shape[:2], dtype=torch.long) if labels is None else labels, mask)


def create_random_images(*sizes):
    return [torch.randint(0, 256, (3, height, width), dtype=torch.uint8) for width, height in sizes]


def make_image_batch(*sizes):
    return ImageBatch.from_images(create_random_images(*sizes))


def build_tiny_settings(method="soft-teacher-cuc", preset="cpu", **settings):
    return cucssod.config(method=method, preset=preset, config=TINY_CONFIG, settings=settings, device="cpu")


def build_tiny_method(method="soft-teacher-cuc", preset="cpu", **settings):
    run = build_tiny_settings(method, preset, **settings)
    return BUILT_IN["detection"][method](run, build_detector(run.model, num_classes=4))


def write_json(path, content):
    path.write_text(json.dumps(content), encoding="utf-8")
    return path


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def create_random_coco(seed, images=30, category_ids=(3, 7, 90)):
    rng = np.random.default_rng(seed)
    ids = rng.permutation(10 * images)[:images].tolist()
    boxes = [
        {
            "id": number + 1,
            "image_id": int(rng.choice(ids)),
            "category_id": int(rng.choice(category_ids)),
            "bbox": (bbox := [*rng.uniform(0, 100, 2).round(1).tolist(), *rng.uniform(4, 150, 2).round(1).tolist()]),
            "area": bbox[2] * bbox[3] * 0.8,
            "iscrowd": int(rng.random() < 0.05),
        }
        for number in range(4 * images)
    ]
    return {
        "images": [{"id": number, "file_name": f"{number}.jpg", "width": 256, "height": 256} for number in ids],
        "annotations": boxes,
        "categories": [{"id": number, "name": f"class {number}"} for number in category_ids],
    }


def assert_same_weights(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


def load_checkpoint_weights(run):
    return RunDirectory(run).load_state()["method"]


def stop_after(step):
    return lambda status: status.step == step - 1 and signal.raise_signal(signal.SIGINT)


def stop_in(stage):
    """Return a callback that sends SIGINT once in `stage`. A second signal would skip the checkpoint."""
    waiting = [stage]
    return lambda status: status.stage in waiting and waiting.pop() and signal.raise_signal(signal.SIGINT)


def write_mosaic_dataset(shapes, directory, column_count, row_count):
    """Write a mosaic of the validation images, and return the path of its ground truth."""
    coco, boxes = read_json(shapes.val), []
    source_image = Image.new("RGB", (96 * column_count, 96 * row_count))
    for index in range(column_count * row_count):
        image, (x, y) = coco["images"][index % 16], (index % column_count * 96, index // column_count * 96)
        source_image.paste(Image.open(shapes.root / "val" / image["file_name"]), (x, y))
        image_boxes = [box for box in coco["annotations"] if box["image_id"] == image["id"]]
        boxes += [box | {"image_id": 1, "bbox": np.add(box["bbox"], [x, y, 0, 0]).tolist()} for box in image_boxes]
    directory.mkdir()
    source_image.save(directory / "sheet.png")
    images = [{"id": 1, "file_name": "sheet.png"}]
    return write_json(
        directory / "truth.json", {"images": images, "annotations": boxes, "categories": coco["categories"]}
    )


TINY_MASKS = TINY | {"config": TINY_CONFIG.with_name("segmentation.toml")}
CPU = {"device": "cpu", "precision": "fp32"}
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


def load_first_batch(method, data, device="cpu"):
    """Return the first batch of the method's last stage."""
    streams, views = method.build_stages(data)[-1].streams, method.settings.views
    loading = views.to_view_settings() if method.task == "segmentation" else views
    return next(
        TrainingBatches(
            streams() if callable(streams) else streams, loading, torch.device(device), (0,)
        ).iter_from_step(0)
    )


def read_holdout_datasets(labeled, share, images=()):
    """Return the labelled, unlabelled and validation datasets after a holdout of the fraction `share`."""
    sources = training_data.DataSources(labeled, [], None, images, [], None, None)
    settings, inherited = ValidationSettings(hold_out=share), Signatures.from_digests()
    separate = partial(separate_datasets, settings=settings, seed=0, inherited=inherited)
    data = training_data.read_training_data(training_data.read_labeled_parts(sources), sources, separate)
    return data.labeled, data.unlabeled, data.val


def draw_scene(seed, size=(160, 120)):
    """Return a smooth random image. Those of different seeds are not near-duplicates."""
    pixels = np.random.default_rng(seed).integers(30, 200, (7, 7, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


def add_noise(image, seed):
    noise = np.random.default_rng(seed).integers(-6, 7, (image.height, image.width, 3))
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))


def write_clips(directory, scenes, frame_count=1, **annotation):
    """Write a COCO dataset with `frame_count` noisy frames of each scene and two boxes in each, and return its path."""
    directory.mkdir(parents=True)
    images, boxes = [], []
    for scene, frame in itertools.product(scenes, range(frame_count)):
        images.append({"id": len(images) + 1, "file_name": f"{scene}-{frame}-{directory.name}.jpg"})
        noise_seed = [scene, frame, *directory.name.encode()]
        add_noise(draw_scene(scene, (64, 64)), noise_seed).save(directory / images[-1]["file_name"])
        for box in ([4, 4, 20, 20], [30, 30, 24, 24]):
            boxes.append({"id": len(boxes) + 1, "image_id": len(images), "category_id": 1, "bbox": box, **annotation})
    coco = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "disc"}]}
    return write_json(directory / "labels.json", coco)
