"""The `check` command."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cucssod.data.dataset import Dataset, TaskName
from cucssod.data.duplicates import Signatures, group_duplicates, read_thumbnail
from cucssod.data.formats.layout import ReadOptions
from cucssod.data.images import ImageError, ImageSizeError, read_size
from cucssod.data.label_types import count_class_pixels, select_box_images
from cucssod.data.locate import describe_dangling_link, find_files
from cucssod.data.problems import Problem
from cucssod.data.read import open_data, select_classes
from cucssod.data.validation import check_pixel_units, find_box_problems, find_first_copies, find_rejected_boxes
from cucssod.errors import InputError
from cucssod.files import PathLike, Paths, as_paths, is_dangling_link
from cucssod.job import job_scope, record_inputs
from cucssod.outputs import declare_outputs
from cucssod.report.label_sample import DRAWING_DIRECTORY, OVERVIEW_NAME, OVERVIEW_SIGNATURE, write_label_sample

log = logging.getLogger(__name__)
DECODE_CHUNK_SIZE = 256
QUANTILES = {"smallest": 0, "lower_quartile": 0.25, "median": 0.5, "upper_quartile": 0.75, "largest": 1}


@dataclass(frozen=True)
class SplitCounts:
    images: int
    boxes: int


@dataclass(frozen=True)
class CheckResult:
    format: str
    images: int
    boxes: int
    classes: dict[str, int]  # the box count of each class, or for masks its image count
    pixels: dict[str, int]  # the pixel count of each class, for masks
    splits: dict[str, SplitCounts]
    images_without_boxes: int
    images_without_label_file: int  # beside VOC labels or masks; they are not among `images`
    most_boxes_in_an_image: int
    box_sides: dict[str, float]  # quantiles of the square root of the area, in pixels
    image_sides: dict[str, float]  # quantiles of the long side
    problems: list[Problem]
    videos: int = 0  # their sampled frames are among `images`
    overview: Path | None = None  # the drawing of a sample of the labels


@job_scope()
def check(
    data: PathLike,
    *,
    images: Paths = (),
    classes: Sequence[str] = (),
    ignore: int | None = None,
    task: TaskName | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    advance: Callable[[float], None] | None = None,
) -> CheckResult:
    """Count what all splits of `data` hold, decode every image, and list every problem.

    `task="segmentation"` reads polygons as masks. With `out`, a sample of the labels is drawn into that directory.
    """
    overview = None if out is None else Path(out) / OVERVIEW_NAME
    drawings = [overview.with_name(DRAWING_DIRECTORY)] if overview else []
    outputs = declare_outputs([overview] if overview else [], drawings, OVERVIEW_SIGNATURE)
    directories = as_paths(images)
    layout = open_data(Path(data), ReadOptions(directories, classes, ignore, task=task))
    problems: list[Problem] = []
    splits = {}
    for name, read in layout.splits.items():
        try:
            splits[name] = read()
        except InputError as error:
            if len(layout.splits) == 1:
                raise
            problems.append(Problem("unreadable labels", f"{data}:{name}", None, str(error)))
    problems += [problem for split in splits.values() for problem in split.problems]
    splits = {name: find_files(select_classes(split, classes), directories) for name, split in splits.items()}
    problems += _find_split_overlap(splits)
    by_box_count = sorted(splits.values(), key=lambda split: -len(split.boxes))
    parts = _deduplicate_images(
        [find_files(select_classes(layout.whole(), classes), directories)] if layout.whole else by_box_count
    )
    if layout.whole and len(splits) == len(layout.splits):
        problems += _find_images_without_split(parts[0], splits)
    if overview:
        record_inputs(path for part in parts for path in part.paths)
        outputs.claim_paths(overwrite=overwrite)
    parts, thumbnails, image_problems = _decode_images(parts, advance)
    if overview and not _draw_readable_images(parts, image_problems, overview.parent):
        overview = None
    for part in parts:
        problems += part.problems + find_box_problems(part)[1] + find_rejected_boxes(part)
        try:
            check_pixel_units(part)
        except InputError as error:
            problems.append(Problem("invalid box", str(part.source), None, str(error)))

    counts, pixels, box_parts = Counter[str](), Counter[str](), list(map(select_box_images, parts))
    for part in parts:
        pixels.update(count_class_pixels(part))
        counts.update(dict(zip(part.class_names, part.class_counts.tolist(), strict=True)))
    per_image = np.concatenate([[], *(part.image_counts for part in box_parts)])
    return CheckResult(
        format=layout.format,
        images=sum(map(len, parts)),
        boxes=sum(int(part.class_counts.sum()) for part in box_parts),
        classes=dict(counts),
        pixels=dict(pixels),
        splits={
            name: SplitCounts(len(part), len(select_box_images(part).boxes)) for name, part in splits.items() if name
        },
        images_without_boxes=int(np.count_nonzero(per_image == 0)),
        images_without_label_file=sum(len(part.unannotated_images) for part in parts),
        most_boxes_in_an_image=int(per_image.max(initial=0)),
        box_sides=_compute_quantiles([np.sqrt(part.boxes.xywh[:, 2:].prod(axis=1)) for part in box_parts]),
        image_sides=_compute_quantiles([part.sizes.max(axis=1)[part.sizes.all(axis=1)] for part in parts]),
        problems=list(dict.fromkeys(problems + image_problems + _find_duplicates(parts, thumbnails))),
        videos=sum(len(part.videos) for part in parts),
        overview=overview,
    )


def _draw_readable_images(parts: list[Dataset], problems: list[Problem], output_directory: Path) -> bool:
    """Draw a sample of the images that have none of `problems`, and return whether there is one."""
    unreadable_paths = {"", *(problem.file for problem in problems)}
    parts = [
        part.select_subset(np.array([path not in unreadable_paths for path in part.paths], bool)) for part in parts
    ]
    if has_images := any(map(len, parts)):
        write_label_sample(output_directory, parts)
    else:
        log.warning(f"No image can be read, so nothing is drawn in {output_directory}.")
    return has_images


def _find_split_overlap(splits: dict[str, Dataset]) -> list[Problem]:
    training_paths = (
        set(splits["train"].paths) - {""} if "train" in splits and not splits["train"].pseudo_labeled else set()
    )
    return [
        Problem("duplicate image", path, None, f"{path} is in both train and {name}. Remove it from one of them.")
        for name in ("val", "test")
        for path in (splits[name].paths if name in splits else ())
        if path in training_paths
    ]


def _find_images_without_split(whole: Dataset, splits: dict[str, Dataset]) -> list[Problem]:
    listed_paths = {"", *(path for split in splits.values() for path in split.paths)}
    return [
        Problem("unused labels", path, None, f"{path} has labels, but is in no split. Add it to a split's list.")
        for path, box_count in zip(whole.paths, whole.image_counts.tolist(), strict=True)
        if box_count and path not in listed_paths
    ]


def _deduplicate_images(parts: list[Dataset]) -> list[Dataset]:
    """Return `parts` without repeated images. One file may list a subset of another, as a labelled fold does."""
    listed_keys: set[str] = set()
    disjoint_parts = []
    for part in parts:
        keys = [path or name for path, name in zip(part.paths, part.file_names, strict=True)]
        disjoint_parts.append(part.select_subset(np.array([key not in listed_keys for key in keys], bool)))
        listed_keys.update(keys)
    return disjoint_parts


def _decode_images(
    parts: list[Dataset], advance: Callable[[float], None] | None
) -> tuple[list[Dataset], np.ndarray, list[Problem]]:
    """Return the parts with all sizes filled in, the thumbnail of each image, and the images that cannot be used."""
    parts = [replace(part, sizes=part.sizes.copy()) for part in parts]

    jobs, problems = [(part, image_index) for part in parts for image_index in range(len(part))], []
    thumbnails = Signatures.from_digests(np.zeros(len(jobs))).thumbnails

    def decode_image(index: int) -> Problem | None:
        part, image_index = jobs[index]
        path, image_id = part.paths[image_index], part.image_ids[image_index] if part.format == "coco" else None
        if not path:
            name = part.file_names[image_index]
            message = f"{part.source} lists {name}, which was not found. Add --images DIR, or remove the entry."
            return Problem("missing image", name, image_id, message)
        if is_dangling_link(path):
            return Problem("unreadable image", path, image_id, describe_dangling_link(path))
        try:
            if not part.sizes[image_index].all():
                part.sizes[image_index] = read_size(path)
            thumbnails[index] = read_thumbnail(path, part.sizes[image_index].tolist())
        except ImageError as error:
            is_wrong_size = isinstance(error, ImageSizeError)
            return Problem("wrong size" if is_wrong_size else "unreadable image", path, image_id, str(error))
        return None

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as executor:
        for start in range(0, len(jobs), DECODE_CHUNK_SIZE):
            chunk = range(len(jobs))[start : start + DECODE_CHUNK_SIZE]
            problems += list(filter(None, executor.map(decode_image, chunk)))
            if advance:
                advance(min(1, (start + DECODE_CHUNK_SIZE) / len(jobs)))
    return parts, thumbnails, problems


def _find_duplicates(parts: list[Dataset], thumbnails: np.ndarray) -> list[Problem]:
    """Return a problem for each image that repeats an earlier one. `thumbnails` has a row for each image of `parts`."""
    all_paths = [path for part in parts for path in part.paths]
    paths = list(filter(None, all_paths))
    copies = find_first_copies(paths)
    groups = group_duplicates(Signatures(copies, thumbnails[list(map(bool, all_paths))]), paths)
    problems = []
    for index in np.flatnonzero(groups != np.arange(len(paths))).tolist():
        path, is_copy = paths[index], copies[index] != index
        if is_copy:
            message = f"{path} has the same bytes as {paths[copies[index]]}. Keep one of them."
        else:
            message = f"{path} shows almost the same as {paths[groups[index]]}. Keep them in the same split."
        problems.append(Problem("duplicate image" if is_copy else "near-duplicate image", path, None, message))
    return problems


def _compute_quantiles(parts: list[np.ndarray]) -> dict[str, float]:
    """Return the `QUANTILES` of the concatenated `parts`."""
    values = np.concatenate([[], *parts])
    return {name: round(float(np.quantile(values, quantile)), 1) for name, quantile in QUANTILES.items() if len(values)}
