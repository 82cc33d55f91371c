"""Reading and validating the datasets of `train` before its first step."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import numpy as np

from cucssod.data.align import match_images
from cucssod.data.dataset import Dataset, TaskName, concatenate_datasets
from cucssod.data.formats.image_directory import build_image_dataset
from cucssod.data.formats.layout import ReadOptions
from cucssod.data.ground_truth import require_ground_truth
from cucssod.data.locate import locate_images
from cucssod.data.names import get_base_name
from cucssod.data.problems import raise_or_warn
from cucssod.data.rasterize import find_empty_masks, rasterize_dataset
from cucssod.data.read import read_labeled, read_unlabeled, select_classes
from cucssod.data.validation import check_pixel_units, find_box_problems
from cucssod.errors import InputError
from cucssod.loading.sampling import create_rng
from cucssod.loading.settings import ViewSettings
from cucssod.loading.tiling import Tiles, build_covering_tiles, sample_training_tiles
from cucssod.methods.base import TrainingData
from cucssod.methods.pseudo_label_metrics import PseudoLabelEvaluator
from cucssod.metrics.coco import align_ground_truth_classes
from cucssod.runs.holdout import RunDatasets

log = logging.getLogger(__name__)
Empty = Literal["background", "unlabeled"]


@dataclass(frozen=True)
class DataSources:
    """The paths of a run's datasets, and the options for reading them."""

    labeled: Sequence[Path]
    unlabeled: Sequence[Path]
    val: Path | None
    images: Sequence[Path]
    classes: Sequence[str]
    ignore: int | None
    empty: Empty | None
    task: TaskName | None = None  # None: masks train a segmenter, and all other labels a detector

    def read_dataset(self, path: Path, purpose: str, *, limit: bool = True) -> Dataset:
        return read_labeled(path, purpose, self.images, self.classes, self.ignore, limit=limit, task=self.task)


class LabeledParts(NamedTuple):
    parts: list[Dataset]  # the labelled images of each source
    unlabeled_parts: list[Dataset]  # their images that become unlabelled data

    @property
    def task(self) -> TaskName:
        return self.parts[0].task


def read_training_data(
    read: LabeledParts, sources: DataSources, separate: Callable[[RunDatasets], RunDatasets]
) -> RunDatasets:
    """Return the labelled, unlabelled and validation images, after `separate` has removed their overlap."""
    unlabeled_parts = read.unlabeled_parts + [
        locate_images(read_unlabeled(path, "train", sources.images), sources.images) for path in sources.unlabeled
    ]
    sources = replace(sources, task="segmentation") if read.task == "segmentation" else sources
    val = require_ground_truth(sources.read_dataset(sources.val, "val"), "--val") if sources.val else None
    val = None if val is None else locate_images(val, sources.images)
    labeled = concatenate_datasets(read.parts)
    _check_one_task([labeled, val or labeled])
    is_ground_truth = np.concatenate([np.full(len(part), not part.pseudo_labeled) for part in read.parts])
    unlabeled = concatenate_datasets(unlabeled_parts) if unlabeled_parts else None
    data = separate(RunDatasets(labeled, is_ground_truth, unlabeled, val))

    boxes = data.labeled.boxes
    is_region = boxes.crowd | boxes.ignored
    labeled = replace(data.labeled, boxes=boxes[~is_region], ignore_regions=boxes[is_region].sort_by_image())
    if not len(labeled.boxes):
        raise InputError(f"{labeled.source} has no box to learn from: all are crowds, empty or rejected. Add labels.")
    if data.val:
        check_pixel_units(data.val)
    return replace(
        data,
        labeled=labeled,
        val=data.val and align_ground_truth_classes(data.val, labeled.classes, str(labeled.source)),
    )


def _check_one_task(sets: Sequence[Dataset]) -> None:
    if len(kinds := {dataset.task: dataset.source for dataset in sets}) > 1:
        raise InputError(
            f"{kinds['detection']} has boxes, but {kinds['segmentation']} has masks. Give data of one kind, "
            "or add --task segmentation to read polygons as masks."
        )


def read_labeled_parts(sources: DataSources) -> LabeledParts:
    if not sources.labeled:
        raise InputError("There is nothing to learn from. Give labelled data with --labeled.")
    if sources.empty not in (None, *get_args(Empty)):
        raise InputError(f"--empty {sources.empty} is unknown. Use background or unlabeled.")
    parts, unlabeled_parts = [], []
    for path in sources.labeled:
        # An image that has only boxes of other classes is still labelled, so --classes is applied last.
        part = sources.read_dataset(path, "train", limit=False)
        if part.masks and part.format != "masks":
            labeled, unlabeled = _separate_empty_masks(part, sources)
            parts += [select_classes(subset, sources.classes) for subset in labeled]
            unlabeled_parts += unlabeled
            continue
        if part.masks:
            parts.append(locate_images(select_classes(part, sources.classes), sources.images))
            unlabeled_parts += _collect_unmasked_images(part, sources.empty)
            continue
        if sources.empty is None and not part.pseudo_labeled:
            _check_empty_images(part, part.image_counts == 0)
        part = locate_images(part.with_unannotated_images() if sources.empty else part, sources.images)
        check_pixel_units(part)
        part = select_classes(part, sources.classes) if part.pseudo_labeled else part
        has_boxes = np.isin(np.arange(len(part)), part.boxes.image[part.boxes.accepted])
        if sources.empty == "unlabeled" and not has_boxes.all():
            unlabeled_parts.append(part.select_subset(~has_boxes))
        # An image with no accepted pseudo-box is uncertain, and is not treated as background.
        if sources.empty == "unlabeled" or (sources.empty is None and part.pseudo_labeled):
            part = part.select_subset(has_boxes)
        usable, problems = find_box_problems(part)
        raise_or_warn(problems)
        parts.append(select_classes(replace(part, boxes=part.boxes[usable & part.boxes.accepted]), sources.classes))
    _check_one_task(parts)
    return LabeledParts(parts, unlabeled_parts)


def _collect_unmasked_images(part: Dataset, empty: Empty | None) -> list[Dataset]:
    """Return the images of `part` that have no mask, if `empty` makes them unlabelled data."""
    if empty == "background":
        raise InputError("--empty background is for boxes. Give an image that shows nothing a mask of background.")
    if part.unannotated_images and not empty:
        log.info(f"{part.source}: {len(part.unannotated_images)} images have no mask; --empty unlabeled uses them.")
    return (
        [locate_images(build_image_dataset(part.source, Path(), part.unannotated_images))]
        if part.unannotated_images and empty
        else []
    )


def _separate_empty_masks(part: Dataset, sources: DataSources) -> tuple[list[Dataset], list[Dataset]]:
    """Return the labelled and the unlabelled parts of a rasterized dataset. `sources.empty` applies as for boxes."""
    if sources.empty is None and not part.pseudo_labeled:
        _check_empty_images(part, find_empty_masks(part))
    labeled, unannotated = locate_images(part, sources.images), []
    if sources.empty and part.unannotated_images:
        unannotated = [locate_images(build_image_dataset(part.source, Path(), part.unannotated_images))]
    if sources.empty != "unlabeled":
        empty_parts = [replace(images, classes=part.classes, outlines=[]) for images in unannotated]
        return [labeled, *(rasterize_dataset(images, ReadOptions()) for images in empty_parts)], []
    is_empty = find_empty_masks(labeled)
    unlabeled = labeled.select_subset(is_empty).drop_labels()
    return [labeled.select_subset(~is_empty)], list(filter(len, [unlabeled, *unannotated]))


def _check_empty_images(part: Dataset, is_empty: np.ndarray) -> None:
    spare_count = len(part.unannotated_images)
    empty, total = np.count_nonzero(is_empty) + spare_count, len(part) + spare_count
    if 2 * empty > total:
        raise InputError(
            f"{part.source}: {empty} of {total} images have no {'polygon' if part.masks else 'box'}. If they show none "
            "of the objects, add --empty background. If they are not labelled yet, add --empty unlabeled."
        )
    if spare_count:
        log.info(f"{part.source}: {spare_count} images have no label file and are left out; --empty takes them in.")


def read_audit(path: Path, sources: DataSources, labeled: Dataset, unlabeled: Dataset) -> PseudoLabelEvaluator:
    if labeled.masks:
        raise InputError("--unlabeled-truth is for boxes. For masks, run `pseudolabel` and give its output to `eval`.")
    check_pixel_units(ground_truth := require_ground_truth(sources.read_dataset(path, "train"), "--unlabeled-truth"))
    ground_truth = align_ground_truth_classes(ground_truth, labeled.classes, str(labeled.source))
    indices = match_images(unlabeled, ground_truth)
    unlabeled_indices = np.full(len(ground_truth), -1)
    unlabeled_indices[indices[indices >= 0]] = np.flatnonzero(indices >= 0)
    boxes = ground_truth.boxes.remap_indices(image=unlabeled_indices)
    return PseudoLabelEvaluator(replace(unlabeled, classes=ground_truth.classes, boxes=boxes), indices >= 0)


def build_training_data(data: RunDatasets, audit: PseudoLabelEvaluator | None, views: ViewSettings) -> TrainingData:
    """Return the datasets that the method reads: the images, or their tiles if `views.tile` is set."""
    labeled, unlabeled, ground_truth = data.labeled, data.unlabeled, data.ground_truth
    if not views.tile:
        return TrainingData(labeled, unlabeled, audit, ground_truth=ground_truth)

    def tile_images(images: Dataset) -> Tiles:
        return build_covering_tiles(images, views, create_rng("tiles"))

    def sample_tiles(images: Dataset) -> Tiles:
        return sample_training_tiles(images, views, create_rng("tiles"))

    if audit:
        audit_tiles = tile_images(audit.ground_truth)
        audit = PseudoLabelEvaluator(audit_tiles, audit.is_annotated[audit_tiles.source_indices])
    training_tiles = sample_tiles(labeled)
    ground_truth_tiles = training_tiles if ground_truth is labeled else ground_truth and sample_tiles(ground_truth)
    uniform_tiles = tile_images(ground_truth or labeled)
    unlabeled_tiles = tile_images(unlabeled) if unlabeled else None
    return TrainingData(training_tiles, unlabeled_tiles, audit, uniform_tiles, ground_truth=ground_truth_tiles)


def compute_fingerprint(dataset: Dataset | None) -> str:
    """Return a digest of the classes, file names and labels of `dataset` that does not depend on its location."""
    if dataset is None:
        return "none"
    digest = hashlib.sha256(
        "\n".join([*dataset.class_names, *map(get_base_name, dataset.paths)]).encode(errors="replace")
    )
    for column in (
        dataset.boxes.image,
        dataset.boxes.label,
        dataset.boxes.area if dataset.masks else dataset.boxes.xywh,
    ):
        digest.update(column.tobytes())
    return digest.hexdigest()[:16]
