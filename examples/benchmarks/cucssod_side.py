"""The measurements of speed.py that the command line does not give. Usage: cucssod_side.py FUNCTION JSON"""

import json
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import cucssod
from cucssod.data.locate import locate_images
from cucssod.data.read import read_labeled, read_unlabeled
from cucssod.engine.device import PRECISIONS, open_device_context
from cucssod.engine.ema import update_teacher
from cucssod.engine.optimizer import OptimizerWrapper
from cucssod.inference.model_file import load_detector
from cucssod.loading.loader import TrainingBatches
from cucssod.methods import BUILT_IN
from cucssod.methods.base import TrainingData
from cucssod.runs.initialization import initialize_detector
from cucssod.tasks.detection.predictor import detect_objects

MMDETECTION_NAMES = {
    r"backbone\.network": "backbone",
    r"fpn\.laterals\.(\d)": r"neck.lateral_convs.\1.conv",
    r"fpn\.outputs\.(\d)": r"neck.fpn_convs.\1.conv",
    r"rpn\.conv": "rpn_head.rpn_conv",
    r"rpn\.objectness": "rpn_head.rpn_cls",
    r"rpn\.deltas": "rpn_head.rpn_reg",
    r"roi_head\.first": "roi_head.bbox_head.shared_fcs.0",
    r"roi_head\.second": "roi_head.bbox_head.shared_fcs.1",
    r"roi_head\.classifier": "roi_head.bbox_head.fc_cls",
    r"roi_head\.regressor": "roi_head.bbox_head.fc_reg",
}


def time_interleaved(works: dict[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Seconds of each round after the first. Taking turns cancels the machine's drift."""
    seconds = {name: [] for name in works}
    for _ in range(rounds + 1):
        for name, work in works.items():
            started = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - started)
    return {name: values[1:] for name, values in seconds.items()}


def compute_median_ratio(seconds: list[float], reference: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(seconds, reference, strict=True))


def export_weights(model: str, out: str) -> dict:
    """Save a model under mmdetection's names, so that both sides run the same weights."""
    detector, metadata = load_detector(Path(model))
    state = detector.state_dict()
    state["roi_head.first.weight"] = state["roi_head.first.weight"].unflatten(1, (49, -1)).mT.flatten(1)
    for name in ("rpn.objectness.weight", "rpn.deltas.weight"):
        state[name] = state[name][..., None, None]
    renamed = {
        re.sub(cucssod_name, mmdetection_name, name): tensor.contiguous()
        for name, tensor in state.items()
        for cucssod_name, mmdetection_name in MMDETECTION_NAMES.items()
        if re.match(cucssod_name, name)
    }
    torch.save(renamed, out)
    ids, classes = zip(*metadata.classes, strict=True)
    colours = {name: state[f"backbone.{name}"].tolist() for name in ("mean", "std")}
    return {"weights": out, "ids": ids, "classes": classes, "channels": detector.backbone.channels, **colours}


def measure_peak(precision: str) -> dict:
    """The machine's best rate on a large convolution."""
    with open_device_context("cpu", precision) as hardware:
        options = {"dtype": PRECISIONS[hardware.precision], "memory_format": torch.channels_last}
        pixels, weight = torch.randn(8, 256, 40, 40).to(**options), torch.randn(256, 256, 3, 3).to(**options)
        seconds = min(time_interleaved({"": lambda: F.conv2d(pixels, weight, padding=1)}, 20)[""])
    gflops = 2 * pixels.numel() * 256 * 9 / seconds / 1e9
    return {
        "gflops": gflops,
        "precision": hardware.precision,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }


def time_steps(model: str, labeled: str, unlabeled: str, settings: dict, rounds: int) -> dict:
    """A Soft Teacher step's arithmetic, and the time that CUC, the weighted loss and EMAD add to it."""
    data = TrainingData(locate_images(read_labeled(Path(labeled))), locate_images(read_unlabeled(Path(unlabeled))))
    with open_device_context("cpu") as hardware:

        def build_step_function(name: str) -> Callable[[], None]:
            run = cucssod.config(method=name, preset="paper", settings=settings)
            stage = BUILT_IN["detection"][name](
                run, initialize_detector(run.model, data.labeled.class_names, None, model)
            ).build_stages(data)[-1]
            batches = TrainingBatches(stage.streams, run.views, hardware.device, (0, 1)).iter_from_step(0)
            updater = OptimizerWrapper(stage.updates[0], run.optimizer, hardware)

            def step() -> None:
                updater.step(next(batches), run.optimizer.rate)
                update_teacher(stage.get_ema_groups(1000, 180_000))

            return step

        plain = build_step_function("soft-teacher")
        seconds = time_interleaved({"plain": plain, "cuc": build_step_function("soft-teacher-cuc")}, rounds)
        with FlopCounterMode(display=False) as counter:
            for _ in range(4):
                plain()
    return {
        "cuc_ratio": compute_median_ratio(seconds["cuc"], seconds["plain"]),
        "gflop": counter.get_total_flops() / 4e9,
    }


def time_inference(model: str, val: str, images: str, rounds: int) -> dict:
    """From files to boxes in the original pixels, without and with both uncertainties of every candidate."""
    (detector, metadata), dataset = load_detector(Path(model)), locate_images(read_unlabeled(Path(val)), [Path(images)])
    with open_device_context("cpu") as hardware:
        works = {
            "plain": lambda: detect_objects(detector, dataset, metadata.views, hardware),
            "labels": lambda: detect_objects(detector, dataset, metadata.views, hardware, metadata.rule),
        }
        seconds = time_interleaved(works, rounds)
    return {
        "images_per_second": len(dataset) / statistics.median(seconds["plain"]),
        "pseudolabel_ratio": compute_median_ratio(seconds["labels"], seconds["plain"]),
    }


if __name__ == "__main__":
    functions = {f.__name__: f for f in (export_weights, measure_peak, time_steps, time_inference)}
    print(json.dumps(functions[sys.argv[1]](**json.loads(sys.argv[2]))))
