"""The tasks of Label Studio's JSON and JSON-MIN exports, and the images that their results refer to."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec

from cucssod.data.formats.label_studio_regions import Result
from cucssod.data.names import is_image
from cucssod.data.problems import RecordError
from cucssod.errors import InputError

GENERIC_WORDS = {"image", "img", "photo", "url"}


class Annotation(msgspec.Struct):
    """A person's annotation, a draft, or a model's prediction."""

    result: list[Result] | None = None
    was_cancelled: bool | None = False
    skipped: bool | None = False
    ground_truth: bool | None = False
    created_at: str | float | None = None
    updated_at: str | float | None = None


class Task(msgspec.Struct):
    data: dict[str, Any]
    id: int | str | None = None
    annotations: list[Annotation] | None = None
    completions: list[Annotation] | None = None  # the name of `annotations` before Label Studio 1.0
    predictions: list[Annotation | int] | None = None  # An export may list only their ids.
    drafts: list[Annotation | int] | None = None

    @property
    def submitted(self) -> list[Annotation]:
        return rank_annotations(self.annotations or self.completions)


def rank_annotations(annotations: Sequence[Annotation | int] | None) -> list[Annotation]:
    """Return those that were not cancelled: the one marked as ground truth first, then from the latest."""
    valid = [one for one in annotations or [] if isinstance(one, Annotation) and not (one.was_cancelled or one.skipped)]
    return sorted(valid, key=lambda one: (bool(one.ground_truth), str(one.updated_at or one.created_at or "")))[::-1]


def convert_tasks(path: Path, records: Sequence[dict[str, Any]]) -> list[Task]:
    """Return one task per record, except that JSON-MIN's records for one task are joined."""
    tasks: dict[object, Task] = {}
    for number, record in enumerate(records, 1):
        is_minimal = not isinstance(record.get("data"), dict)
        try:
            task = msgspec.convert(_expand_minimal_record(record) if is_minimal else record, Task, strict=False)
        except (msgspec.ValidationError, RecordError) as error:
            raise InputError(
                f"{path}: entry {number} is not a Label Studio task: {error}. "
                "Give a Label Studio export in JSON or JSON-MIN format, or a COCO file."
            ) from None
        key = (task.id, str(find_image_names(task.data))) if is_minimal and task.id is not None else number
        task.id = number if task.id is None else task.id
        if (first := tasks.setdefault(key, task)) is not task:  # JSON-MIN lists the latest annotation first.
            first.annotations = (task.annotations or []) + (first.annotations or [])
    return list(tasks.values())


def find_image_names(data: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the file names under each key of a task's `data` that holds an image URL, or a list of them."""
    names = {}
    for key, value in data.items():
        urls = value if isinstance(value, list) else [value]
        if urls and all(isinstance(url, str) and url for url in urls):
            names[key] = list(map(_convert_url_to_name, urls))
    images = {key: values for key, values in names.items() if all(map(is_image, values))}
    # Beside a URL, a bare file name is metadata. A URL may also have no suffix.
    with_directory = {key: values for key, values in images.items() if "/" in str(data[key])}
    return with_directory or images or {key: names[key] for key in (["image"] if "image" in names else list(names)[:1])}


def find_target_image(result: Result, image_names: Mapping[str, Sequence[str]]) -> tuple[str, int]:
    """Return the key of `image_names`, and the index in its list, of the image that `result` was drawn on."""
    if sum(map(len, image_names.values())) == 1:
        return next(iter(image_names)), 0
    if not result.to_name:
        raise RecordError("it has several images, and JSON-MIN does not say which has a region. Export as JSON.")
    # `to_name` names an <Image> tag. Only the labelling setup, which is not exported, links that to a key.
    keys = [key for key in image_names if len(image_names) == 1 or key == result.to_name]
    keys = keys or [key for key in image_names if _get_specific_words(key) == _get_specific_words(result.to_name)]
    if len(keys) != 1:
        raise RecordError(
            f"to_name {result.to_name!r} does not identify one of the images {list(image_names)} in `data`. "
            "Replace each `to_name` with the key of its image."
        )
    image_count = len(image_names[keys[0]])
    # Without `item_index`, a numbered tag may show any item of the list.
    is_ambiguous = result.item_index is None and image_count > 1 and re.search(r"\d", result.to_name)
    if is_ambiguous or not 0 <= (index := result.item_index or 0) < image_count:
        raise RecordError(
            f"item_index {result.item_index} does not identify one of the {image_count} images in {keys[0]!r}. "
            "Set each result's `item_index` to the index of its image."
        )
    return keys[0], index


def _expand_minimal_record(record: dict[str, Any]) -> dict[str, Any]:
    """JSON-MIN has the task's data, and a list of values for each control tag, in one object."""
    lists = {key: values for key, values in record.items() if isinstance(values, list)}
    results = [
        {"from_name": key, "value": value} | {side: value.get(side) for side in ("original_width", "original_height")}
        for key, values in lists.items()
        for value in values
        if isinstance(value, dict) and any(name == "original_width" or name.endswith("labels") for name in value)
    ]
    if not (results or record.keys() & {"annotation_id", "annotator"}) and any(
        isinstance(value, dict) for values in lists.values() for value in values
    ):
        raise RecordError("it has neither `data` nor `annotation_id`")
    is_annotated = results or record.get("annotation_id") not in (None, "")
    annotation = {"result": results} | {key: record.get(key) for key in ("created_at", "updated_at")}
    metadata = ("annotator", "annotation_id", "created_at", "updated_at", "lead_time", "id")
    data = {key: value for key, value in record.items() if key not in metadata}
    return {"id": record.get("id"), "data": data, "annotations": [annotation] if is_annotated else []}


def _convert_url_to_name(url: str) -> str:
    if match := re.search(r"/\?(?:d|filepath)=(.*)", url):  # local storage, or an upload behind the proxy
        return unquote(match[1])
    return unquote(url.partition("?")[0] if "://" in url else url)


def _get_specific_words(name: str) -> set[str]:
    """Return {"left"} for both img-left and left_image."""
    return set(map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+|[^\W\da-zA-Z_]+", name))) - GENERIC_WORDS
