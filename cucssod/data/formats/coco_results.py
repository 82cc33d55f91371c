"""Matching the records of a COCO results list to the ground truth's images and classes."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path, PurePosixPath

from cucssod.data.dataset import Dataset
from cucssod.data.formats.coco_records import AnnotationRecord
from cucssod.data.names import normalize_path
from cucssod.data.path_suffix_index import PathSuffixIndex
from cucssod.errors import InputError


def assign_image_ids(path: Path, records: Sequence[AnnotationRecord], ground_truth: Dataset) -> None:
    """Set the `image_id` of each record that has a `file_name`. Its own `image_id` may be just the file's stem."""
    names_by_id = dict(zip(map(str, ground_truth.image_ids), ground_truth.file_names, strict=True))
    ids_by_name = dict(zip(ground_truth.file_names, ground_truth.image_ids, strict=True))
    suffix_index = PathSuffixIndex(ground_truth.file_names)

    @cache
    def find_image_id(file_name: str, image_id: int | str | None) -> int | str | None:
        listed_name = names_by_id.get(str(image_id), "")
        if listed_name == file_name:
            return image_id
        if name := file_name if file_name in ids_by_name else suffix_index.find_path(file_name):
            return ids_by_name[name]
        # Several images have this base name. An id that is not just the stem tells them apart.
        if not _is_stem(image_id, file_name) and f"/{normalize_path(listed_name)}".endswith(
            f"/{normalize_path(file_name)}"
        ):
            return image_id
        raise InputError(
            f"{path}: file_name {file_name!r} matches no image of {ground_truth.source}, or several. Give the "
            "ground truth of these images, or remove `file_name` to match by `image_id`."
        )

    for record in records:
        if record.file_name:
            record.image_id = find_image_id(record.file_name, record.image_id)


def find_category_offset(path: Path, records: Sequence[AnnotationRecord], ground_truth: Dataset) -> int:
    """Return what `category_id` exceeds the ground truth's ids by: Ultralytics writes the class index plus 1."""
    class_count, category_ids = len(ground_truth.classes), {record.category_id for record in records}
    if 0 in category_ids or sorted(category.id for category in ground_truth.classes) != list(range(class_count)):
        return 0
    identities = {(record.image_id, record.file_name) for record in records}
    if not (identities and all(name and _is_stem(image_id, name) for image_id, name in identities)):
        return 0
    if class_count in category_ids:
        return 1
    first_label = [category.id for category in ground_truth.classes].index(0)
    if (
        ground_truth.format == "coco" and not ground_truth.class_counts[first_label]
    ):  # Roboflow's category 0 is a placeholder.
        return 0
    raise InputError(
        f"{path}: no category_id is 0 or {class_count}, so it is unknown whether they count from 0, as in "
        f"{ground_truth.source}, or from 1, as in Ultralytics. Write the ground truth's category ids and image ids, "
        "and remove `file_name`."
    )


def _is_stem(image_id: int | str | None, file_name: str) -> bool:
    return str(image_id).lstrip("0") == PurePosixPath(file_name).stem.lstrip("0")
