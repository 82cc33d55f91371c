"""The base class and the training data of all detection and segmentation methods."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import nn

from cucssod.data.dataset import Dataset, TaskName
from cucssod.engine.pseudo_label_store import LabelStore
from cucssod.engine.stage import LabelStage, Stage
from cucssod.engine.state import TrainerState
from cucssod.errors import InputError
from cucssod.loading.sampling import create_rng
from cucssod.loading.settings import ViewSettings
from cucssod.methods.pseudo_label_metrics import PseudoLabelEvaluator
from cucssod.methods.settings.base import MethodSettings
from cucssod.metrics.names import MAIN_METRIC, METRIC_NAMES
from cucssod.models.base import Detector
from cucssod.settings import Table

LABELING_TIME_FRACTION = 0.15  # of a timed run; a label stage skips the images that remain after it


class ExternalTeacher(NamedTuple):
    """A trained detector that labels the unlabeled images for another run."""

    detector: Detector
    views: ViewSettings
    class_indices: np.ndarray  # [C] the teacher's index of each of the run's classes, or -1


@dataclass(frozen=True)
class TrainingData:
    labeled: Dataset
    unlabeled: Dataset | None
    audit: PseudoLabelEvaluator | None = None
    unbiased_sample: Dataset | None = None  # has the unlabeled images' object density, if `labeled` favors dense tiles
    store: LabelStore = field(default_factory=lambda: LabelStore(Path("labels")))
    processes: int = 1  # the number of ranks over which each batch is split
    ground_truth: Dataset | None = None  # the subset of `labeled` without pseudo-labels; None if that is all
    load_teacher: Callable[[], ExternalTeacher] | None = None  # a function, since a resumed run may not need the file

    @property
    def reference(self) -> Dataset:
        """Return the images that may refine or calibrate pseudo-labels. It is empty if all labels are pseudo-labels."""
        return self.labeled if self.ground_truth is None else self.ground_truth

    @property
    def unlabeled_dataset(self) -> Dataset:
        assert self.unlabeled is not None
        return self.unlabeled

    def check_unlabeled_indices(self, indices: np.ndarray) -> None:
        if not len(indices) or indices.max() >= len(self.unlabeled_dataset):
            raise InputError(
                f"The labels in {self.store.directory} match no image of {self.unlabeled_dataset.source}. Check those "
                "images with `cucssod check`, and train into a new --out."
            )


class Method(nn.Module):
    """A training method. Its state dict contains all of its state that a resume needs."""

    task: ClassVar[TaskName]
    Settings: ClassVar[type[MethodSettings]]
    defaults: ClassVar[Table] = {}  # the paper's values, where they differ from the settings' defaults
    needs_unlabeled: ClassVar[bool] = False

    def __init__(self, settings: Any, student: Any) -> None:
        super().__init__()
        self.settings = settings
        self.student = student.train()

    def build_stages(self, data: TrainingData) -> list[Stage | LabelStage]:
        raise NotImplementedError

    def check_start(self, *, trained: bool) -> None:
        """Raise InputError for settings that would fail in a later stage. `trained` is true with --init.

        It is not called for a resumed run.
        """

    def build_label_stage(
        self,
        name: str,
        dataset: Dataset,
        predict_shard: Callable[[list[int]], dict[str, np.ndarray]],
        max_images: int = 0,
    ) -> LabelStage:
        """Return a stage over `max_images` random images of `dataset`; by default, as many as the run can train on."""
        max_images = max_images or self.settings.budget.step_count * self.settings.batch.unlabeled or len(dataset)
        indices = create_rng(self.settings.seed, name).permutation(len(dataset))[:max_images]
        return LabelStage(name, indices, predict_shard, LABELING_TIME_FRACTION)

    def render_sample_grid(self, data: TrainingData) -> np.ndarray | None:
        """Return an image [h, w, 3] of samples for the report, if the method has any."""
        return None

    def count_used_pseudo_labels(self, state: TrainerState) -> int:
        """Return the number of pseudo-boxes or pixels trained on. A stored box counts only once."""
        per_image = state.totals.get("pseudo/used", 0) + state.totals.get("pixels_used", 0)
        return round(min(per_image * self.settings.batch.unlabeled, state.peaks.get("stored_boxes", math.inf)))

    def get_warnings(self, state: TrainerState) -> dict[str, str]:
        """Return warnings about the run so far, keyed by topic."""
        warnings, metric = {}, MAIN_METRIC[self.task]
        name, latest_scores = METRIC_NAMES[metric], {result["role"]: result[metric] for result in state.validations}
        if latest_scores.get("student", 0) > 0.02 and latest_scores.get("teacher", 1) < latest_scores["student"] / 10:
            warnings["teacher"] = (
                f"The teacher's {name} is {latest_scores['teacher']:.3f} while the student's is "
                f"{latest_scores['student']:.3f}. Lower teacher.momentum so that it follows the student more closely."
            )
        later_scores = [result[metric] for result in state.validations if result["step"] > state.first_stage_steps]
        if state.progress >= 1 and state.kept["step"] == 0:
            best = max(result[metric] for result in state.validations if result["step"])
            warnings["harm"] = (
                f"Training did not improve on the model of --init: its validation {name} is {state.kept[metric]:.3f}, "
                f"and later steps reached at best {best:.3f}. The model of --init is kept."
            )
        elif state.progress >= 1 and later_scores and state.kept["step"] <= state.first_stage_steps:
            warnings["harm"] = (
                f"The unlabelled images did not help: validation {name} was {state.kept[metric]:.3f} in the burn-in "
                f"and at best {max(later_scores):.3f} after it. The burn-in's model is kept."
            )
        if state.first_share == 1:
            option = "--minutes" if self.settings.budget.minutes else "--steps"
            warnings["short"] = (
                "The run is too short to learn even the labelled images, so the unlabelled ones are not used: they "
                f"would lower the score. Raise {option}, or omit it for a length that suits the data."
            )
        return warnings
