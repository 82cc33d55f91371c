"""mmdetection's side of speed.py, which starts it in mmdetection's own Python with one JSON argument.

It is the shipped Soft Teacher config under mmengine's Runner. Only sizes, data and the starting weights change.
"""

import json
import resource
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import mmdet.datasets
import mmdet.engine
import mmdet.models
import torch
from mmengine import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

IMPORTS_MB = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
CONFIG = ".mim/configs/soft_teacher/soft-teacher_faster-rcnn_r50-caffe_fpn_180k_semi-0.1-coco.py"


class Stopwatch(Hook):
    priority = "LOWEST"

    def __init__(self):
        self.ticks = []

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.ticks.append(time.perf_counter())


def iter_tables(node):
    if isinstance(node, dict):
        yield node
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from iter_tables(child)


def build_config(job, scratch):
    config = Config.fromfile(Path(mmdet.__file__).parent / CONFIG)
    width, side = job["width"], (job["size"], job["size"])
    changes = {
        "ResNet": {"depth": job["depth"], "style": "pytorch", "init_cfg": None},
        "FPN": {"in_channels": job["channels"], "out_channels": width},
        "RPNHead": {"in_channels": width, "feat_channels": width},
        "SingleRoIExtractor": {"out_channels": width},
        "RoIAlign": {"sampling_ratio": 2},
        "Shared2FCBBoxHead": {"in_channels": width, "num_classes": len(job["classes"])},
        "DetDataPreprocessor": {"mean": job["mean"], "std": job["std"], "bgr_to_rgb": True},
        "RandomResize": {"scale": [side, side]},
        "Resize": {"scale": side},
        "CocoDataset": {
            "data_root": "",
            "data_prefix": {"img": job["images"]},
            "metainfo": {"classes": job["classes"]},
        },
    }
    for table in list(iter_tables([config.model, config.train_dataloader, config.test_dataloader])):
        table.update(changes.get(table.get("type"), {}))
    detector = config.model.detector
    detector.train_cfg.rcnn.sampler.num = job["rois"]
    for stage in (detector.train_cfg.rpn_proposal, detector.test_cfg.rpn):
        stage.max_per_img = job["proposals"]
    datasets = [*config.train_dataloader.dataset.datasets, config.test_dataloader.dataset]
    for dataset, name in zip(datasets, ("labeled", "unlabeled", "val"), strict=True):
        dataset.ann_file = job[name]
    for loader in (config.train_dataloader, config.test_dataloader):
        loader.update(num_workers=0, persistent_workers=False)  # the cores are all busy already
    config.optim_wrapper.optimizer.lr = job["rate"]
    config.train_cfg.max_iters = job["steps"]
    config.default_hooks.checkpoint = None
    config.update(val_cfg=None, val_dataloader=None, val_evaluator=None, work_dir=scratch, log_level="ERROR")
    config.randomness = {"seed": 0}
    return config


def train(runner):
    runner.register_hook(stopwatch := Stopwatch())
    runner.train()
    return {"seconds_per_step": statistics.median(b - a for a, b in pairwise(stopwatch.ticks))}


@torch.no_grad()
def predict(runner, job):
    detector, loader, predictions = runner.model.student.eval(), Runner.build_dataloader(runner.cfg.test_dataloader), []
    detector.test_step(next(iter(loader)))
    started = time.perf_counter()
    for batch in loader:
        for image in detector.test_step(batch):
            boxes = image.pred_instances
            rows = zip(boxes.bboxes.tolist(), boxes.labels.tolist(), boxes.scores.tolist(), strict=True)
            predictions += [
                {"image_id": image.img_id, "category_id": job["ids"][c], "bbox": [x, y, r - x, b - y], "score": s}
                for (x, y, r, b), c, s in rows
            ]
    seconds = time.perf_counter() - started
    Path(job["results"]).write_text(json.dumps(predictions))
    return {"images_per_second": len(loader.dataset) / seconds}


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        runner = Runner.from_cfg(build_config(job, scratch))
        runner.model.init_weights = lambda: None  # Runner.train would undo the loading below
        for model in (runner.model.student, runner.model.teacher):
            model.load_state_dict(torch.load(job["weights"]))
        result = predict(runner, job) if "results" in job else train(runner)
    print(json.dumps(result | {"imports_mb": IMPORTS_MB, "torch": torch.__version__}))
