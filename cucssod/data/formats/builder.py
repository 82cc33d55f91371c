"""Building a dataset image by image, for formats that identify classes by name instead of by id."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cucssod.data.dataset import MAX_COORDINATE, Annotations, Category, Dataset, TaskName
from cucssod.data.names import IGNORE_CLASS, normalize_class_name
from cucssod.data.outlines import Outline
from cucssod.data.problems import Kind, Problem, RecordError
from cucssod.errors import InputError

CROWD_ATTRIBUTES = ("is_crowd", "iscrowd", "crowd")  # Datumaro writes the first, and FiftyOne the second
IGNORE_ATTRIBUTES = ("ignore", "ignored")


class RegionFlags(NamedTuple):
    is_crowd: bool = False
    is_ignored: bool = False


NO_FLAGS, NO_OUTLINE = RegionFlags(), Outline()


def find_region_flags(attribute_names: Iterable[str]) -> RegionFlags:
    """Return the flags of a shape, given the names of its attributes that are true."""
    names = set(map(str.lower, attribute_names))
    return RegionFlags(not names.isdisjoint(CROWD_ATTRIBUTES), not names.isdisjoint(IGNORE_ATTRIBUTES))


def parse_number(text: str | None, field_name: str) -> float:
    """Parse a coordinate. A comma is a decimal separator, because none of these formats groups thousands."""
    try:
        value = float((text or "").replace(",", "."))
    except ValueError:
        value = math.nan
    if not abs(value) < MAX_COORDINATE:
        description = "missing" if text is None else repr(text.strip()[:40])
        raise RecordError(f"{field_name} is {description}, but must be a number. Fix it or remove the box.")
    return value


def get_bounding_box(xs: Sequence[float], ys: Sequence[float]) -> tuple[float, float, float, float]:
    return min(xs), min(ys), max(xs), max(ys)


def get_rotated_box_bounds(xyxy: Sequence[float], degrees: float) -> Sequence[float]:
    """Return the axis-aligned bounds of the box `xyxy` rotated about its center, which is how CVAT stores it."""
    x0, y0, x1, y1 = xyxy
    if x1 < x0 or y1 < y0:  # The rotation could hide the negative size, which callers reject.
        return xyxy
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    x_margin, y_margin = ((x1 - x0) * (cos - 1) + (y1 - y0) * sin) / 2, ((y1 - y0) * (cos - 1) + (x1 - x0) * sin) / 2
    return x0 - x_margin, y0 - y_margin, x1 + x_margin, y1 + y_margin


def compute_ellipse_box(x: float, y: float, x_radius: float, y_radius: float, degrees: float) -> Sequence[float]:
    """Return [x0, y0, x1, y1] of an ellipse that is rotated about its center (x, y)."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    half_width, half_height = math.hypot(x_radius * cos, y_radius * sin), math.hypot(x_radius * sin, y_radius * cos)
    return x - half_width, y - half_height, x + half_width, y + half_height


def is_true(value: object) -> bool:
    """Return whether `value` is a checked checkbox attribute, which exporters write as text, a number or a bool."""
    return str(value).strip().lower() in ("true", "1", "1.0", "yes")


class DatasetBuilder:
    def __init__(
        self,
        source: Path,
        format: str,
        image_directories: Sequence[Path],
        classes: Sequence[str] = (),
        task: TaskName | None = None,
    ) -> None:
        self.source, self.format, self.image_directories = source, format, list(image_directories)
        self.labels = {name: label for label, name in enumerate(dict.fromkeys(map(normalize_class_name, classes)))}
        self.file_names: list[str] = []
        self.label_files: list[str] = []
        self.sizes: list[tuple[float, float]] = []
        self.boxes: list[tuple[float, ...]] = []  # image, label, id, x0, y0, x1, y1
        self.flags: list[RegionFlags] = []
        self.keeps_outlines = task == "segmentation"
        self.outlines: list[Outline] = []
        self.problems: list[Problem] = []

    def add_image(self, file_name: str, size: tuple[float, float], label_file: str) -> None:
        if min(size) < 0:
            raise RecordError(f"the image's size is {size[0]:g} x {size[1]:g}. Give its width and height in pixels.")
        self.file_names.append(file_name)
        self.sizes.append(size)
        self.label_files.append(label_file)

    def add_box(
        self,
        name: str | None,
        xyxy: Sequence[float],
        id: int,
        flags: RegionFlags = NO_FLAGS,
        outline: Outline = NO_OUTLINE,
    ) -> None:
        """Add a box to the last image."""
        if not (name := normalize_class_name(name or "")):
            raise RecordError("the box has no class name. Name its class or remove it.")
        if xyxy[2] < xyxy[0] or xyxy[3] < xyxy[1]:
            raise RecordError("the box has a negative width or height. Fix it or remove it.")
        self.boxes.append((len(self.file_names) - 1, self.labels.setdefault(name, len(self.labels)), id, *xyxy))
        # As a crowd, a region of IGNORE_CLASS is no object for COCO's metrics either.
        self.flags.append(RegionFlags(is_crowd=True, is_ignored=True) if name == IGNORE_CLASS else flags)
        if self.keeps_outlines:
            self.outlines.append(outline)

    def report_problem(
        self, kind: Kind, file: str, cause: object, id: int | str | None = None, location: str = ""
    ) -> None:
        self.problems.append(Problem(kind, file, id, f"{file}{location and ', '}{location}: {cause}"))

    def report_error(self, kind: Kind, file: str, error: InputError) -> None:
        """Record `error`, whose message already names the file."""
        self.problems.append(Problem(kind, file, None, str(error)))

    def build_dataset(self, first_class_id: int = 1) -> Dataset:
        rows = np.array(self.boxes, np.float64).reshape(-1, 7)
        xywh = np.hstack([rows[:, 3:5], rows[:, 5:] - rows[:, 3:5]])
        crowd, ignored = np.array(self.flags, bool).reshape(-1, 2).T
        return Dataset(
            self.source,
            [Category(label + first_class_id, name) for name, label in self.labels.items()],
            list(range(1, len(self.file_names) + 1)),
            self.file_names,
            np.array(self.sizes).reshape(-1, 2).round().astype(np.int64),
            Annotations.from_columns(rows[:, 0], rows[:, 1], xywh, id=rows[:, 2], crowd=crowd, ignored=ignored),
            self.image_directories,
            format=self.format,
            label_files=self.label_files,
            problems=self.problems,
            outlines=self.outlines if self.keeps_outlines else None,
        )
