"""The interface through which the commands use a model, whether it predicts boxes or masks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from cucssod.data.dataset import Dataset
from cucssod.data.write import Format
from cucssod.inference.model_file import DetectorMetadata, SegmenterMetadata
from cucssod.outputs import Outputs
from cucssod.tasks.inference import InferenceJob
from cucssod.tasks.training import TrainingJob

# The outputs of `uncertainty`. Each task writes some of them.
REVIEW_FILES = ("review.html", "images.csv", "boxes.csv", "uncertainty.png", "label-errors.csv", "selected.json")
HEAT_MAPS = "heat-maps"


@dataclass(frozen=True)
class LabelOptions:
    """The options of `pseudolabel` that a task interprets."""

    format: Format
    keep_all: bool
    min_precision: float | None
    min_score: float | None = None


@dataclass(frozen=True)
class Task:
    """The components of one task. Its `Evaluator` is separate, because scoring a file must not import torch."""

    training_job_class: type[TrainingJob]
    load_model: Callable[[Path], tuple[nn.Module, DetectorMetadata | SegmenterMetadata]]  # (model file)
    create_predictor: Callable[[Path, str, str], Any]  # (run, device, precision)
    declare_prediction_outputs: Callable[[Path], Outputs]  # (out)
    write_predictions: Callable[[InferenceJob, float, bool], Any]  # (job, min_score, draw)
    declare_label_outputs: Callable[[Path, Path, LabelOptions], Outputs]  # (run, out, options)
    write_pseudo_labels: Callable[[InferenceJob, LabelOptions, Dataset | None], Any]  # (job, options, validation data)
    read_review_dataset: Callable[[Path, Sequence[Path], Sequence[str]], Dataset]  # (data, image directories, classes)
    write_review: Callable[[InferenceJob, int, float], Any]  # (job, images to select, min_score)
    label_type: str  # the word for its labels in messages
    labels_suffix: str  # of the path that `write_pseudo_labels` writes by default
