"""Label Studio's tasks JSON, read and written. Boxes are in percent of the upright image."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.sax.saxutils import quoteattr

import msgspec
import numpy as np

from cucssod.data.dataset import Dataset, TaskName
from cucssod.data.formats.builder import NO_OUTLINE, DatasetBuilder, find_region_flags
from cucssod.data.formats.coco import decode_json, list_default_directories
from cucssod.data.formats.coco_masks import iterate_regions, list_region_classes
from cucssod.data.formats.label_studio_regions import (
    Region,
    UnsupportedShape,
    build_region_outline,
    compute_region_box,
    group_results,
)
from cucssod.data.formats.label_studio_tasks import (
    Task,
    convert_tasks,
    find_image_names,
    find_target_image,
    rank_annotations,
)
from cucssod.data.formats.run_lengths import encode_brush
from cucssod.data.images import ImageError, read_size
from cucssod.data.locate import find_image_paths
from cucssod.data.masks import IGNORE
from cucssod.data.problems import Kind, RecordError
from cucssod.files import LARGE_FILE_BYTES, read_text

log = logging.getLogger(__name__)
LOCAL_FILES = "/data/local-files/?d="


@dataclass
class _TaskImage:
    task_id: int | str | None
    data_key: str
    file_name: str
    regions: list[Region]

    def __post_init__(self) -> None:
        self.size = max((result.size for region in self.regions for result in region.results), default=(0, 0))


def read_label_studio(path: Path, image_directories: Sequence[Path] = (), task_name: TaskName | None = None) -> Dataset:
    """Read one annotation per task. Predictions are read only from a file that has no annotation at all."""
    records = decode_json(path, read_text(path, LARGE_FILE_BYTES), list[dict[str, Any]], "Label Studio's")
    tasks = convert_tasks(path, records)
    is_annotated = any(task.submitted for task in tasks)
    builder = DatasetBuilder(path, "label-studio", list_default_directories(path), task=task_name)
    task_images = [_collect_images(builder, task, is_annotated) for task in tasks]
    if is_annotated and (skipped_count := sum(not task.submitted for task in tasks)):
        log.info(f"{path}: {skipped_count} tasks have no annotation and are skipped.")
    # A key that no region refers to may hold a reference image, which is not known to be background.
    annotated_keys = {image.data_key for images in task_images for image in images if image.regions}
    images = [
        image
        for images in task_images
        for image in [image for image in images if image.data_key in annotated_keys] or images
    ]
    _fill_missing_sizes(builder, images, image_directories)
    has_classes = any(region.labels or region.choices for image in images for region in image.regions)
    for image in images:
        builder.add_image(image.file_name, image.size, str(path))
        for region in image.regions:
            _add_region(builder, image, region, has_classes)
    return replace(builder.build_dataset(), pseudo_labeled=not is_annotated)


def _collect_images(builder: DatasetBuilder, task: Task, is_annotated: bool) -> list[_TaskImage]:
    """Return the images of `task` with their regions. `is_annotated` says whether any task has an annotation."""

    def report_task(kind: Kind, cause: object) -> None:
        builder.report_problem(kind, str(builder.source), cause, task.id, f"task {task.id}")

    predictions = rank_annotations(task.predictions)
    annotations = task.submitted if is_annotated else predictions
    if not task.submitted and any(draft.result for draft in rank_annotations(task.drafts)):
        report_task("unused labels", "its draft was not submitted, so it is skipped. Submit it in Label Studio.")
    elif not annotations and any(prediction.result for prediction in predictions):
        report_task("unused labels", "it has only predictions, so it is skipped. Submit it in Label Studio.")
    if is_annotated and not annotations:
        return []
    if any(annotation.result for annotation in annotations[1:]):
        cause = f"it has {len(annotations)} {'annotations' if is_annotated else 'predictions'}."
        report_task("unused labels", f"{cause} Only the one marked as ground truth, or else the latest, is used.")
    if not (image_names := find_image_names(task.data)):
        report_task("unreadable labels", "its data has no image URL. Export a project that labels images.")
        return []
    regions = defaultdict(list)
    try:
        for region in group_results(annotations[0].result or []) if annotations else []:
            regions[find_target_image(region.results[0], image_names)].append(region)
    except RecordError as cause:
        report_task("unreadable labels", cause)
        return []
    return [
        _TaskImage(task.id, key, file_name, regions[key, index])
        for key, file_names in image_names.items()
        for index, file_name in enumerate(file_names)
    ]


def _fill_missing_sizes(
    builder: DatasetBuilder, images: Sequence[_TaskImage], image_directories: Sequence[Path]
) -> None:
    """Imported results may have no `original_width` and `original_height`."""
    if incomplete := [image for image in images if image.regions and not all(image.size)]:
        file_names = [image.file_name for image in images]
        paths = find_image_paths(builder.source, file_names, builder.image_directories, image_directories)
        for image in incomplete:
            with suppress(ImageError):  # `_add_region` reports the missing size.
                image.size = read_size(paths[image.file_name])


def _add_region(builder: DatasetBuilder, image: _TaskImage, region: Region, has_classes: bool) -> None:
    def report_region(kind: Kind, cause: object) -> None:
        builder.report_problem(
            kind, str(builder.source), cause, image.task_id, f"task {image.task_id}, region {region.number}"
        )

    try:
        if region.results[0].geometry and not all(image.size):
            raise RecordError(
                f"it has no original_width and original_height, and {image.file_name} cannot be read. "
                "Give the image's directory with --images."
            )
        xyxy = compute_region_box(region, *image.size)
        outline = build_region_outline(region, *image.size) if builder.keeps_outlines else NO_OUTLINE
        flags = find_region_flags(region.choices if region.labels else ())
        builder.add_box(_get_class_name(region, has_classes), xyxy, region.number, flags, outline)
    except UnsupportedShape as shape:
        report_region("unused labels", f"{shape} has no box, so it is skipped. Draw a box if it marks an object.")
    except RecordError as cause:
        report_region("invalid box", cause)
    else:
        if extra_labels := region.labels[1:]:
            report_region("unused labels", f"its labels {extra_labels} are skipped. A box has only its first label.")


def _get_class_name(region: Region, has_classes: bool) -> str:
    """`has_classes` says whether any region of the file has a label or a choice."""
    result = region.results[0]
    if names := region.labels[:1] or region.choices:
        if len(names) > 1:
            raise RecordError(f"it has no label, and several choices: {names}. Keep only the choice that is its class.")
        return names[0]
    if not result.type:
        raise RecordError("it has no label, and JSON-MIN does not link choices to regions. Export as JSON.")
    # A project with one class needs no <Labels>. The name of its control tag is then the class name.
    return "" if has_classes or result.type.endswith("labels") else result.from_name


def encode_tasks(dataset: Dataset, urls: Sequence[str], model_version: str) -> bytes:
    tasks = []
    for image_index, url in enumerate(urls):
        boxes, size = dataset.get_image_boxes(image_index), dataset.sizes[image_index]
        # Label Studio's validator rejects a box that exceeds the image by a rounding error.
        corners = (100 * boxes.xyxy / np.tile(size, 2)).clip(0, 100).round(5)
        regions = [
            {
                "id": f"{image_index}-{box_index}",
                "type": "rectanglelabels",
                "from_name": "label",
                "to_name": "image",
                "original_width": int(size[0]),
                "original_height": int(size[1]),
                "image_rotation": 0,
                "score": round(score, 6),
                "value": {"x": x0, "y": y0, "width": x1 - x0, "height": y1 - y0, "rotation": 0}
                | {"rectanglelabels": [dataset.classes[label].name]},
            }
            for box_index, ((x0, y0, x1, y1), label, score) in enumerate(
                zip(corners.tolist(), boxes.label.tolist(), boxes.score.tolist(), strict=True)
            )
        ]
        # Label Studio can sort tasks by this, the least confident first.
        score = round(float(boxes.score.min()), 6) if len(boxes) else 0
        prediction = {"model_version": model_version, "score": score, "result": regions}
        tasks.append({"data": {"image": url}, "predictions": [prediction]})
    return msgspec.json.encode(tasks)


def encode_mask_tasks(
    class_names: Sequence[str], masks: Iterable[np.ndarray], urls: Sequence[str], model_version: str
) -> bytes:
    """Return tasks with one brush region for each class in an image. `masks` yields class indices [h, w]."""
    classes, tasks = list_region_classes(class_names), []
    for image_index, (url, labels) in enumerate(zip(urls, masks, strict=True)):
        regions = [
            {
                "id": f"{image_index}-{value}",
                "type": "brushlabels",
                "from_name": "label",
                "to_name": "image",
                "original_width": labels.shape[1],
                "original_height": labels.shape[0],
                "image_rotation": 0,
                "value": {"format": "rle", "rle": encode_brush(pixels), "brushlabels": [classes[value]]},
            }
            for value, pixels in iterate_regions(labels, classes)
        ]
        score = round(float(np.mean(labels != IGNORE)), 6)
        prediction = {"model_version": model_version, "score": score, "result": regions}
        tasks.append(msgspec.Raw(msgspec.json.encode({"data": {"image": url}, "predictions": [prediction]})))
    return msgspec.json.encode(tasks)


def build_local_url(path: str, document_root: Path) -> str:
    return LOCAL_FILES + quote(Path(path).relative_to(document_root).as_posix())


def encode_config(names: Iterable[str], tag: str = "RectangleLabels") -> bytes:
    labels = "".join(f"    <Label value={quoteattr(name)}/>\n" for name in names)
    control = f'  <{tag} name="label" toName="image">\n{labels}  </{tag}>\n'
    return f'<View>\n  <Image name="image" value="$image"/>\n{control}</View>\n'.encode()
