"""The part of `eval` that all tasks share. It does not import torch."""

import logging
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from cucssod.data.dataset import Dataset, TaskName
from cucssod.data.formats.mask_listing import is_listing
from cucssod.data.formats.yolo_predictions import is_yolo_predictions, read_yolo_predictions
from cucssod.data.locate import find_files, locate_images, read_missing_sizes
from cucssod.data.mask_names import LISTING
from cucssod.data.read import select_classes
from cucssod.data.validation import check_pixel_units
from cucssod.errors import InputError
from cucssod.files import PathLike, Paths, as_paths, is_dangling_link, read_head
from cucssod.metrics.coco import check_shared_classes
from cucssod.metrics.miss_rate import broadcast_ignore_regions
from cucssod.metrics.names import METRIC_NAMES
from cucssod.outputs import declare_outputs
from cucssod.report.charts import Chart
from cucssod.report.page import write_page

log = logging.getLogger(__name__)
Metric = Literal["coco", "miss-rate"]
# The task in a COCO file of cucssod's, or escaped in the metadata of a model file, or a Label Studio brush.
MASKS_SIGNATURE = re.compile(rb'"task\\?": ?\\?"segmentation\\?"|"type":"brushlabels"')


@dataclass(frozen=True)
class EvalOptions:
    """The arguments of `evaluate`."""

    data: PathLike
    metric: Metric
    subset: str | None
    out: PathLike | None
    overwrite: bool
    images: Paths
    classes: Sequence[str]
    ignore: int | None
    device: str
    precision: str
    advance: Callable[[float], None] | None


def infer_task(source: Path) -> TaskName | None:
    """Return "segmentation" if `source` is a segmenter or its output."""
    if (source / LISTING).is_file():
        return "segmentation"
    path = source / "model.safetensors" if source.is_dir() else source
    is_segmentation = path.is_file() and (MASKS_SIGNATURE.search(read_head(path, 2**24)) or is_listing(path))
    return "segmentation" if is_segmentation else None


class Evaluator(ABC):
    """Scores any number of predictions against one ground truth."""

    def __init__(self, options: EvalOptions, unfiltered: Dataset) -> None:
        self.options, self.unfiltered = options, unfiltered
        self.page = None if options.out is None else Path(options.out) / "evaluation.html"
        counted = broadcast_ignore_regions(unfiltered) if options.metric == "miss-rate" else unfiltered
        self.ground_truth = select_classes(counted, options.classes)
        if not len(self.ground_truth.boxes):
            raise InputError(f"{options.data} has no box of the --classes that were named. Give data that has some.")
        check_pixel_units(self.ground_truth)
        declare_outputs([self.page] if self.page else []).claim_paths(overwrite=options.overwrite)
        self.evaluations: dict[str, object] = {}
        self.miss_rates: dict[str, Chart] = {}
        self.warnings: list[str] = []

    @abstractmethod
    def score_predictions(self, source: Path, is_model: bool) -> Any:
        """Return the task's result for a model or for stored predictions, and add its section to `evaluations`."""

    def score_source(self, source: Path) -> Any:
        is_model = source.suffix.lower() == ".safetensors" or (source.is_dir() and not (source / LISTING).exists())
        is_model |= source.as_posix().startswith("hf:")
        return self.score_predictions(source, is_model and not is_yolo_predictions(source))

    def read_text_predictions(self, source: Path) -> Dataset:
        """Return the YOLO predictions in `source`, with one image for each of the ground truth."""
        images = replace(self.unfiltered, sizes=read_missing_sizes(self.unfiltered, as_paths(self.options.images)))
        predictions = read_yolo_predictions(source, images, self.options.classes)
        check_shared_classes(self.ground_truth, predictions.classes, str(source))
        return select_classes(predictions, self.options.classes)

    def locate_images(self) -> Dataset:
        for problem in self.ground_truth.problems:
            if problem.kind == "unreadable image" and not is_dangling_link(problem.file):
                raise InputError(problem.message)
        return locate_images(self.ground_truth, as_paths(self.options.images))

    def find_image_files(self, ground_truth: Dataset) -> Dataset:
        return ground_truth if ground_truth.paths else find_files(ground_truth, as_paths(self.options.images))

    def add_unseen_score(
        self, result: Any, run: Path, ground_truth: Dataset, score_subset: Callable[[np.ndarray], float]
    ) -> Any:
        """Return `result` with the score on the images that `run` was not trained on, if it was trained on some."""
        from cucssod.runs.training_record import find_training_images  # it imports torch

        if not (is_trained := find_training_images(run, ground_truth)).any():
            return result
        unseen_score = None if is_trained[ground_truth.boxes.image].all() else score_subset(~is_trained)
        advice = "Give images that it has not seen."
        if unseen_score is not None:
            advice = f"On the other {(~is_trained).sum()}, {METRIC_NAMES[result.metric]} is {unseen_score:.3f}."
        self.warnings.append(
            f"{run} was trained on {is_trained.sum()} of these {len(ground_truth)} images or on near-duplicates, so "
            f"its score on all of them overstates its accuracy. {advice}"
        )
        log.warning(self.warnings[-1])
        return replace(result, training_images=int(is_trained.sum()), unseen_score=unseen_score)

    def write_page(self, groups: Sequence[object] = ()) -> None:
        if self.page and os.environ.get("RANK", "0") == "0":
            title = f"Evaluation on {Path(self.options.data).name}"
            sections = {"evaluations": self.evaluations, "miss_rates": self.miss_rates, "groups": groups}
            write_page(self.page, "evaluation.html", title=title, warnings=self.warnings, **sections)
            log.info(f"Wrote {self.page}.")
