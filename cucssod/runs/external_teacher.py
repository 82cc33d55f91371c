"""Loading the model of `train --teacher`."""

import logging
from pathlib import Path

import torch

from cucssod.data.dataset import Category, match_classes
from cucssod.errors import InputError
from cucssod.inference.model_file import load_detector
from cucssod.loading.settings import ViewSettings
from cucssod.methods.base import ExternalTeacher
from cucssod.runs.initialization import format_class_names
from cucssod.runs.model_lookup import find_model_file

log = logging.getLogger(__name__)


def load_external_teacher(source: Path, classes: list[Category], student_views: ViewSettings) -> ExternalTeacher:
    """Load the detector `source`, and match the student's `classes` to its classes by name."""
    with torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
        detector, metadata = load_detector(find_model_file(source))
    class_indices = match_classes(classes, metadata.classes)
    unknown_names = [category.name for category, index in zip(classes, class_indices, strict=True) if index < 0]
    if len(unknown_names) == len(classes):
        raise InputError(
            f"--teacher {source} has none of the classes {format_class_names(unknown_names)}. It has "
            f"{format_class_names(metadata.class_names)}. Classes are matched by name: rename them, or give another "
            "teacher."
        )
    if metadata.views.tile and not student_views.tile:
        raise InputError(
            f"--teacher {source} works on tiles, and this run does not. "
            f"Add --size {metadata.views.size} --set views.tile={metadata.views.tile}."
        )
    if unknown_names:
        names = format_class_names(unknown_names)
        log.info(f"--teacher {source} lacks {names}, which the burn-in's model labels instead.")
    return ExternalTeacher(detector, metadata.views, class_indices)
