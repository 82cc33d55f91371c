"""Pascal VOC: an XML file for each image."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

from cucssod.data.dataset import Dataset, TaskName, has_model_scores
from cucssod.data.formats.builder import (
    CROWD_ATTRIBUTES,
    IGNORE_ATTRIBUTES,
    DatasetBuilder,
    find_region_flags,
    get_bounding_box,
    get_rotated_box_bounds,
    is_true,
    parse_number,
)
from cucssod.data.formats.layout import Layout, group_by_split
from cucssod.data.formats.pairs import (
    Pair,
    find_pair_split,
    get_relative_name,
    list_files_with_siblings,
    pair_files,
    select_labeled_directories,
)
from cucssod.data.formats.xml import read_xml
from cucssod.data.names import get_base_name, get_pairing_key, normalize_path, parse_split_name
from cucssod.data.outlines import Outline, rasterize_polygon
from cucssod.data.problems import RecordError
from cucssod.errors import InputError
from cucssod.files import read_lines

SPLIT_LIST = re.compile(r"(.*)/imagesets(?:/main)?/([^/]+)\.txt", re.IGNORECASE)


def build_voc_layout(
    source: Path, root: Path, image_directories: Sequence[Path], task: TaskName | None = None
) -> Layout:
    """Return the layout of `source`, which is the directory `root` or one XML file in it."""
    files = list_files_with_siblings(root)
    pairs = select_labeled_directories(pair_files(files, ".xml", image_directories))
    read = partial(_read_pairs, source, root, task)
    if source.suffix.lower() == ".xml":
        source_pairs = [pair for pair in pairs if pair.labels == (root / source.name).as_posix()]
        return Layout("voc", {"": partial(read, source_pairs or [Pair("", str(source))])})
    if lists := _find_split_lists(files):
        return Layout(
            "voc",
            {name: partial(_read_listed_pairs, read, pairs, lists[name]) for name in lists},
            partial(read, pairs),
        )
    return Layout("voc", group_by_split(pairs, partial(find_pair_split, root=root), read))


def _find_split_lists(files: Sequence[str]) -> dict[str, list[re.Match[str]]]:
    """Return the list files of each split, excluding per-class lists such as cat_train.txt."""
    matches = list(filter(None, map(SPLIT_LIST.fullmatch, files)))
    names = {match[2].lower() for match in matches}
    lists: dict[str, list[re.Match[str]]] = {}
    for match in matches:
        if "_" not in (name := match[2].lower()) or name.rpartition("_")[2] not in names:
            lists.setdefault(parse_split_name(name) or name, []).append(match)
    return lists


def _read_listed_pairs(
    read_pairs: Callable[[Sequence[Pair]], Dataset], pairs: Sequence[Pair], lists: Sequence[re.Match[str]]
) -> Dataset:
    by_key = {get_pairing_key(pair.labels or pair.image): pair for pair in pairs}
    selected_pairs = []
    for match in lists:
        for name in read_lines(Path(match[0])):
            expected = f"{match[1]}/Annotations/{name}"
            pair = by_key.get(get_pairing_key(f"{expected}.xml")) or by_key.get(get_pairing_key(expected))
            selected_pairs.append(pair or Pair("", f"{expected}.xml"))
    return read_pairs(list(dict.fromkeys(selected_pairs)))


def _read_pairs(source: Path, root: Path, task: TaskName | None, pairs: Sequence[Pair]) -> Dataset:
    builder = DatasetBuilder(source, "voc", [root, *(root / name for name in ("JPEGImages", "images"))], task=task)
    labeled_names = {normalize_path(get_base_name(pair.image)) for pair in pairs if pair.image and pair.labels}
    scores = []
    for pair in (pair for pair in pairs if pair.labels):
        try:
            annotation = read_xml(Path(pair.labels))
            if (
                not pair.image
                and normalize_path(get_base_name(_get_declared_file_name(annotation, pair))) in labeled_names
            ):
                builder.report_problem(
                    "unused labels", pair.labels, "its image has another XML file, so it is left out."
                )
                continue
            _add_image(builder, annotation, pair, root)
        except InputError as error:
            builder.report_error("unreadable labels", pair.labels, error)
            continue
        except RecordError as cause:
            builder.report_problem("unreadable labels", pair.labels, cause)
            continue
        for index, item in enumerate(annotation.findall("object") + annotation.findall("objects/object"), 1):
            scores.append(_get_score(item))
            flags = find_region_flags(
                name for name in CROWD_ATTRIBUTES + IGNORE_ATTRIBUTES if is_true(_get_attribute(item, name))
            )
            try:
                polygon = _parse_polygon(item) if builder.keeps_outlines else []
                outline = Outline([partial(rasterize_polygon, polygon)] if polygon else [])
                for xyxy in _compute_boxes(item):
                    builder.add_box(item.findtext("name"), xyxy, index, flags, outline)
            except RecordError as cause:
                builder.report_problem("invalid box", pair.labels, cause, index, f"object {index}")
    dataset = replace(builder.build_dataset(), pseudo_labeled=has_model_scores(scores))
    # In VOC, a negative example has a file without objects. An image without a file is not annotated.
    declared_names = {normalize_path(get_base_name(name)) for name in dataset.file_names}
    unannotated_images = [
        pair.image
        for pair in pairs
        if not pair.labels and normalize_path(get_base_name(pair.image)) not in declared_names
    ]
    return replace(dataset.with_class_names(sorted(dataset.class_names)), unannotated_images=unannotated_images)


def _get_attribute(item: Element, name: str) -> str | None:
    """CVAT writes an object's attributes under <attributes>, and FiftyOne as children of <object>."""
    return item.findtext(f"attributes/attribute[name='{name}']/value") or item.findtext(name)


def _get_score(item: Element) -> float:
    try:
        return parse_number(item.findtext("confidence") or item.findtext("score"), "score")
    except RecordError:
        return math.nan


def _compute_boxes(item: Element) -> list[Sequence[float]]:
    """Return [x0, y0, x1, y1] of each <bndbox> of an object, or else of its <robndbox> or <polygon>."""

    def get_numbers(element: Element, *keys: str) -> list[float]:
        return [parse_number(element.findtext(key), key) for key in keys]

    if boxes := item.findall("bndbox"):
        degrees = parse_number(item.findtext("attributes/attribute[name='rotation']/value") or "0", "rotation")  # CVAT
        # Tools disagree on whether pixels count from 0 or 1, and no file says which, so no offset is applied.
        return [get_rotated_box_bounds(get_numbers(box, "xmin", "ymin", "xmax", "ymax"), degrees) for box in boxes]
    if (rotated := item.find("robndbox")) is not None:  # roLabelImg
        x, y, width, height, radians = get_numbers(rotated, "cx", "cy", "w", "h", "angle")
        return [
            get_rotated_box_bounds(
                [x - width / 2, y - height / 2, x + width / 2, y + height / 2], math.degrees(radians)
            )
        ]
    if not (polygon := _parse_polygon(item)):
        raise RecordError("it has no <bndbox>. Add one, or remove the object.")
    return [get_bounding_box(polygon[0::2], polygon[1::2])]


def _parse_polygon(item: Element) -> list[float]:
    """Return [x, y, x, y, ...] of an object's <polygon>, or [] if it has no complete one."""
    xs, ys = (
        [
            parse_number(value.text, value.tag)
            for value in item.iterfind("polygon/*")
            if re.fullmatch(pattern, value.tag)
        ]
        for pattern in (r"x\d+", r"y\d+")
    )
    return [value for point in zip(xs, ys, strict=True) for value in point] if len(xs) == len(ys) else []


def _add_image(builder: DatasetBuilder, annotation: Element, pair: Pair, root: Path) -> None:
    if annotation.tag != "annotation":
        raise RecordError(f"it begins with <{annotation.tag}>, not VOC's <annotation>. Move it out of the dataset.")
    # Renaming the files leaves <filename> stale, so the name of the XML file takes precedence.
    name = get_relative_name(pair.image, root) if pair.image else _get_declared_file_name(annotation, pair)
    width, height = (parse_number(annotation.findtext(f"size/{key}") or "0", key) for key in ("width", "height"))
    builder.add_image(name, (width, height), pair.labels)


def _get_declared_file_name(annotation: Element, pair: Pair) -> str:
    return (annotation.findtext("filename") or "").strip() or f"{Path(pair.labels).stem}.jpg"
