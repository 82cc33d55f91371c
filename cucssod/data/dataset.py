"""The dataset type. It stores columns instead of one object per box, so COCO-sized data needs little memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from cucssod.data.masks import IGNORE, Mask
from cucssod.data.outlines import Outline
from cucssod.data.problems import Problem
from cucssod.errors import InputError

MAX_COORDINATE = 1e9
TaskName = Literal["detection", "segmentation"]


class Category(NamedTuple):
    id: int
    name: str


@dataclass(frozen=True)
class Annotations:
    """M ground-truth or predicted boxes, in pixel coordinates."""

    image: np.ndarray  # [M] image index
    label: np.ndarray  # [M] class index
    xywh: np.ndarray  # [M, 4]
    area: np.ndarray  # [M] determines COCO's size ranges; may be the area of a mask
    crowd: np.ndarray  # [M]
    accepted: np.ndarray  # [M] false for a pseudo-label that the filters rejected
    score: np.ndarray  # [M] NaN if absent, as in the next two columns
    uncertainty: np.ndarray  # [M]
    box_uncertainty: np.ndarray  # [M]
    id: np.ndarray  # [M] identifies the box in its label file
    refined_score: np.ndarray  # [M] the refinement classifier's score, if the model has one
    ignored: np.ndarray  # [M] true for a region that the miss rate excludes
    visible: np.ndarray  # [M] the visible fraction of the object
    embedding: np.ndarray  # [M, E] box features; E is 0 unless uncertainty was estimated

    @classmethod
    def from_columns(
        cls, image: ArrayLike = (), label: ArrayLike = (), xywh: ArrayLike = (), **optional_columns: ArrayLike
    ) -> Self:
        """Build annotations from columns. Those missing from `optional_columns` get their defaults."""
        boxes = np.asarray(xywh, np.float64).reshape(-1, 4)
        score_columns = ("score", "uncertainty", "box_uncertainty", "refined_score")
        defaults: dict[str, np.ndarray] = {"crowd": np.zeros(len(boxes), bool), "accepted": np.ones(len(boxes), bool)}
        defaults |= {"area": boxes[:, 2] * boxes[:, 3]} | dict.fromkeys(score_columns, np.full(len(boxes), np.nan))
        defaults |= {"ignored": np.zeros(len(boxes), bool), "visible": np.ones(len(boxes), np.float32)}
        defaults["id"] = np.arange(1, len(boxes) + 1)
        defaults["embedding"] = np.empty((len(boxes), 0), np.float16)
        columns = {name: np.asarray(optional_columns.get(name, value), value.dtype) for name, value in defaults.items()}
        return cls(np.asarray(image, np.int64), np.asarray(label, np.int64), boxes, **columns)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        parts = list(filter(len, parts)) or [cls.from_columns()]
        return cls(*(np.concatenate([getattr(part, column.name) for part in parts]) for column in fields(cls)))

    def __len__(self) -> int:
        return len(self.image)

    def __getitem__(self, indices: np.ndarray | slice) -> Self:
        return type(self)(*(getattr(self, column.name)[indices] for column in fields(self)))

    @property
    def xyxy(self) -> np.ndarray:
        top_left, sizes = self.xywh[:, :2], self.xywh[:, 2:]
        return np.concatenate([top_left, top_left + sizes], axis=1)

    def remap_indices(self, *, image: np.ndarray | None = None, label: np.ndarray | None = None) -> Self:
        """Map the indices through the lookup tables `image` and `label`, and drop boxes that map to -1."""
        remapped = replace(
            self,
            image=self.image if image is None else image[self.image],
            label=self.label if label is None else label[self.label],
        )
        is_valid = (remapped.image >= 0) & (remapped.label >= 0)
        return remapped if is_valid.all() else remapped[is_valid]

    def sort_by_image(self) -> Self:
        return self if (np.diff(self.image) >= 0).all() else self[np.argsort(self.image, kind="stable")]


@dataclass(frozen=True)
class Dataset:
    source: Path
    classes: list[Category]
    image_ids: list[int | str]
    file_names: list[str]
    sizes: np.ndarray  # [N, 2] width and height; 0 if the label file has none
    boxes: Annotations  # with masks: one full-image box per class present, whose area is the class's pixel count
    image_directories: list[Path]  # candidate base directories of `file_names`, the most likely first
    paths: list[str] = field(default_factory=list)  # empty until the images are located
    format: str = "coco"
    pseudo_labeled: bool = False  # true if a model predicted the labels
    label_files: list[str] = field(default_factory=list)  # one per image; empty if `source` contains all labels
    unannotated_images: list[str] = field(default_factory=list)  # paths of images that have no label file
    problems: list[Problem] = field(default_factory=list)  # the records that the reader skipped
    masks: list[Mask] = field(default_factory=list)  # one per image; empty for a detection dataset
    videos: dict[str, str] = field(default_factory=dict)  # the path of each video name, in unlabelled data
    # One per box, from a reader that was asked for segmentation. `open_data` converts them to `masks`.
    outlines: list[Outline] | None = None
    # For training: boxes that are neither object nor background, sorted by image. They are not in `boxes`.
    ignore_regions: Annotations = field(default_factory=Annotations.from_columns, kw_only=True)

    @property
    def task(self) -> TaskName:
        return "segmentation" if self.masks else "detection"

    def __len__(self) -> int:
        return len(self.image_ids)

    @property
    def class_names(self) -> list[str]:
        return [category.name for category in self.classes]

    @property
    def class_counts(self) -> np.ndarray:
        """The number of boxes per class [C]."""
        return np.bincount(self.boxes.label, minlength=len(self.classes))

    @property
    def image_counts(self) -> np.ndarray:
        """The number of boxes per image [N]."""
        return np.bincount(self.boxes.image, minlength=len(self))

    def read_mask(self, image_index: int) -> np.ndarray:
        """Return the class indices [h, w] uint8 of an image."""
        return self.masks[image_index].read_labels(self.class_names)

    def get_image_boxes(self, image_index: int) -> Annotations:
        return self.boxes[self.get_box_indices(image_index)]

    def get_ignore_regions(self, image_index: int) -> np.ndarray:
        """Return the ignore regions xyxy [N, 4] of an image."""
        return self.ignore_regions[
            slice(*np.searchsorted(self.ignore_regions.image, [image_index, image_index + 1]))
        ].xyxy

    def get_box_indices(self, image_index: int) -> np.ndarray:
        """Return the indices in `boxes` of an image's boxes, in ascending order."""
        order, starts = self._box_index_by_image
        return order[starts[image_index] : starts[image_index + 1]]

    @cached_property
    def _box_index_by_image(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self.boxes.image, kind="stable")
        return order, np.searchsorted(self.boxes.image[order], np.arange(len(self) + 1))

    def select_subset(self, is_selected: np.ndarray) -> Self:
        """Return the images for which `is_selected` [N] is true."""
        return self.select_images(np.flatnonzero(is_selected))

    def select_images(self, image_indices: np.ndarray) -> Self:
        """Return the images at `image_indices`, which must be unique."""
        indices, new_indices = image_indices.tolist(), np.full(len(self), -1)
        new_indices[image_indices] = np.arange(len(image_indices))
        return replace(
            self,
            image_ids=[self.image_ids[index] for index in indices],
            file_names=[self.file_names[index] for index in indices],
            paths=[self.paths[index] for index in indices] if self.paths else [],
            label_files=[self.label_files[index] for index in indices] if self.label_files else [],
            masks=[self.masks[index] for index in indices] if self.masks else [],
            sizes=self.sizes[image_indices],
            boxes=self.boxes.remap_indices(image=new_indices),
            ignore_regions=self.ignore_regions.remap_indices(image=new_indices).sort_by_image(),
        )

    def with_classes(self, classes: Sequence[Category]) -> Self:
        """Return the dataset with its labels mapped to `classes` by name."""
        if self.masks and len(classes) > IGNORE:
            raise InputError(f"{self.source} and the other data have over {IGNORE} classes in all. Use one class list.")
        new_labels = match_classes(self.classes, classes)
        return replace(self, classes=list(classes), boxes=self.boxes.remap_indices(label=new_labels))

    def with_class_names(self, names: Sequence[str]) -> Self:
        return self.with_classes([Category(category_id, name) for category_id, name in enumerate(names, 1)])

    def restrict_classes(self, names: Sequence[str]) -> Self:
        """Return the dataset with only the classes in `names`. In masks, the others become background."""
        if not self.masks:
            return self.with_classes([category for category in self.classes if category.name in names])
        classes, new_labels = with_others_as_background(self.classes, names)
        new_names = {
            old_name: classes[label].name for old_name, label in zip(self.class_names, new_labels, strict=True)
        }
        label_map = {key: name and new_names[name] for key, name in self.masks[0].label_map.items()}
        masks = [replace(mask, label_map=label_map) for mask in self.masks]
        pixel_counts = np.zeros((len(self), len(classes)))
        np.add.at(pixel_counts, (self.boxes.image, new_labels[self.boxes.label]), self.boxes.area)
        return replace(self, classes=classes, boxes=build_class_regions(pixel_counts, self.sizes), masks=masks)

    def drop_labels(self) -> Self:
        return replace(self, boxes=Annotations.from_columns(), masks=[])

    def with_unannotated_images(self) -> Self:
        """Append `unannotated_images` as images without boxes. The images must not be located yet."""
        count = len(self.unannotated_images)
        return replace(
            self,
            image_ids=[*self.image_ids, *range(len(self) + 1, len(self) + count + 1)],
            file_names=self.file_names + self.unannotated_images,
            label_files=self.label_files + [""] * count,
            sizes=np.vstack([self.sizes, np.zeros((count, 2), np.int64)]),
            unannotated_images=[],
        )


def has_model_scores(scores: ArrayLike) -> bool:
    """Return whether every box has a score, and they are not all integers, such as a constant 1 or a user's grades."""
    values = np.asarray(scores, np.float64)
    return bool(np.isfinite(values).all() and (values % 1).any())


def build_class_regions(pixel_counts: np.ndarray, sizes: np.ndarray) -> Annotations:
    """Return the `Dataset.boxes` that represent masks, from `pixel_counts` [N, C] and image `sizes` [N, 2]."""
    image, label = pixel_counts.nonzero()
    return Annotations.from_columns(image, label, np.hstack([0 * sizes, sizes])[image], area=pixel_counts[image, label])


def match_classes(source: Sequence[Category], target: Sequence[Category]) -> np.ndarray:
    """Return the index in `target` of each class of `source`, or -1. Names are compared: ids differ by export."""
    indices = {category.name: index for index, category in enumerate(target)}
    return np.array([indices.get(category.name, -1) for category in source], np.int64)


def with_others_as_background(classes: Sequence[Category], names: Sequence[str]) -> tuple[list[Category], np.ndarray]:
    """Merge the classes not in `names` into background. Return the new classes and each old class's index."""
    merged = [Category(0, category.name if category.name in names else "background") for category in classes]
    remaining = [Category(*entry) for entry in enumerate(dict.fromkeys(category.name for category in merged))]
    return remaining, match_classes(merged, remaining)


def merge_class_lists(*class_lists: Sequence[Category]) -> list[Category]:
    """Return the union of the classes by name. A class keeps its first id unless an earlier class uses it."""
    ids: dict[str, int] = {}
    for classes in class_lists:
        used_ids = set(ids.values())
        max_id = max([0, *used_ids, *(category.id for category in classes)])
        for category in classes:
            if category.name not in ids:
                max_id += category.id in used_ids
                ids[category.name] = max_id if category.id in used_ids else category.id
    return [Category(category_id, name) for name, category_id in ids.items()]


def concatenate_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """Concatenate datasets whose images are located."""
    if len(datasets) == 1:
        return datasets[0]
    classes = merge_class_lists(*(dataset.classes for dataset in datasets))
    paths: list[str] = []
    boxes = []
    for dataset in datasets:
        boxes.append(dataset.with_classes(classes).boxes.remap_indices(image=len(paths) + np.arange(len(dataset))))
        paths += dataset.paths
    sizes = np.concatenate([dataset.sizes for dataset in datasets])
    ids: list[int | str] = list(range(1, len(paths) + 1))
    masks = [mask for dataset in datasets for mask in dataset.masks]
    return Dataset(
        datasets[0].source, classes, ids, paths, sizes, Annotations.concatenate(boxes), [Path()], paths, masks=masks
    )
