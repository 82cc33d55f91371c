"""Writing pseudo-labels in the format of an annotation tool or another trainer."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import yaml

from cucssod.archives import is_archived
from cucssod.data.copies import copy_image, get_common_directory, get_relative_names, with_distinct_stems
from cucssod.data.dataset import Dataset
from cucssod.data.formats import label_studio
from cucssod.data.formats.coco_masks import encode_coco_masks, list_region_classes
from cucssod.data.formats.coco_writer import encode_coco
from cucssod.data.formats.yolo_settings import PSEUDO_LABELS_KEY
from cucssod.data.images import rotate_boxes_upright, rotate_mask_upright
from cucssod.errors import InputError
from cucssod.files import fit_file_name, replace_directory_atomically, write_bytes

log = logging.getLogger(__name__)
Format = Literal["coco", "yolo", "cvat", "label-studio"]
# Not "score": CVAT would also export it on manual boxes, which would then be read as predictions.
CVAT_ATTRIBUTES = {"model_score": "score", "uncertainty": "uncertainty", "box_uncertainty": "box_uncertainty"}
CVAT_NUMBER_INPUT = {"input_type": "number", "mutable": False, "default_value": "0", "values": ["0", "10", "0.0001"]}
Origin = Mapping[str, Any]  # metadata of the model that predicted the labels


def list_output_files(format: Format, output_path: Path) -> list[Path]:
    """Return the path of the labels, followed by that of the tool's configuration file, if it needs one."""
    sidecar_suffixes = {"cvat": ".labels.json", "label-studio": ".config.xml"}
    return [
        output_path,
        *(
            [output_path.parent / fit_file_name(output_path.stem, sidecar_suffixes[format])]
            if format in sidecar_suffixes
            else []
        ),
    ]


def check_servable(dataset: Dataset) -> None:
    if is_archived(dataset.paths[0]):
        raise InputError(f"Label Studio cannot show images inside {dataset.source}. Extract the zip file first.")
    if len({os.path.splitdrive(path)[0].lower() for path in dataset.paths}) > 1:
        raise InputError(
            f"Label Studio serves one directory, but {dataset.source} has images on several drives. Move them."
        )


def write_labels(format: Format, dataset: Dataset, output_path: Path, origin: Origin) -> None:
    if format == "coco":
        write_bytes(output_path, encode_coco(dataset, output_path, **origin))
    else:  # these tools display images after EXIF rotation
        WRITERS[format](_apply_exif_rotation(dataset), output_path, origin)


def _apply_exif_rotation(dataset: Dataset) -> Dataset:
    """Return `dataset` with upright sizes and boxes. `_iterate_upright_masks` rotates its masks."""
    sizes, xywh = dataset.sizes.copy(), dataset.boxes.xywh.copy()
    for index in range(len(dataset)):
        box_indices = dataset.get_box_indices(index)
        sizes[index], xywh[box_indices] = rotate_boxes_upright(
            dataset.paths[index], dataset.sizes[index].tolist(), xywh[box_indices]
        )
    return replace(dataset, sizes=sizes, boxes=replace(dataset.boxes, xywh=xywh))


def _iterate_upright_masks(dataset: Dataset) -> Iterator[np.ndarray]:
    return (rotate_mask_upright(path, dataset.read_mask(index)) for index, path in enumerate(dataset.paths))


def _write_yolo(dataset: Dataset, output_path: Path, origin: Origin) -> None:
    """Write a YOLO dataset. The images are copied, because YOLO derives label paths from image paths."""
    settings = {
        "train": "images",
        "val": "images",
        PSEUDO_LABELS_KEY: True,
        "names": dict(enumerate(dataset.class_names)),
    }
    # Ultralytics swaps the last "images" of a path for "labels".
    names = [re.sub(r"(?i)(^|/)(images|labels)(?=/)", r"\1\2_", name) for name in get_relative_names(dataset.paths)]
    with replace_directory_atomically(output_path) as directory:
        for index, name in enumerate(with_distinct_stems(names)):
            copy_image(dataset.paths[index], directory / "images" / name)
            boxes = dataset.get_image_boxes(index)
            fractions = np.hstack([boxes.xywh[:, :2] + boxes.xywh[:, 2:] / 2, boxes.xywh[:, 2:]]) / np.tile(
                dataset.sizes[index], 2
            )
            rows = (
                f"{label} {x:.6f} {y:.6f} {w:.6f} {h:.6f}\n"
                for label, (x, y, w, h) in zip(boxes.label, fractions, strict=True)
            )
            write_bytes((directory / "labels" / name).with_suffix(".txt"), "".join(rows).encode())
        write_bytes(directory / "data.yaml", yaml.safe_dump(settings, allow_unicode=True, sort_keys=False).encode())


def _write_cvat(dataset: Dataset, output_path: Path, origin: Origin) -> None:
    """Write COCO JSON as CVAT's importer requires: integer ids, no category 0, and a `segmentation` per box."""
    numbered = replace(dataset.with_class_names(dataset.class_names), image_ids=list(range(1, len(dataset) + 1)))
    if dataset.masks:
        # Datumaro keeps a mask as run lengths only if iscrowd is 1, and otherwise approximates it by polygons.
        content = encode_coco_masks(numbered, _iterate_upright_masks(dataset), output_path, iscrowd=1, **origin)
        names, attributes = list(list_region_classes(dataset.class_names).values()), []
    else:
        coco = msgspec.json.decode(encode_coco(numbered, output_path, **origin))
        for box in coco["annotations"]:
            box |= {"segmentation": [], "attributes": {name: box[key] for name, key in CVAT_ATTRIBUTES.items()}}
        content, names = msgspec.json.encode(coco), dataset.class_names
        # CVAT drops attributes that a label does not declare.
        attributes = [{"name": name, **CVAT_NUMBER_INPUT} for name in CVAT_ATTRIBUTES]
    labels = [{"name": name, "type": "any", "attributes": attributes} for name in names]
    definition_path = list_output_files("cvat", output_path)[1]
    write_bytes(definition_path, msgspec.json.format(msgspec.json.encode(labels)))
    write_bytes(output_path, content)
    log.info(f'In CVAT, paste {definition_path} into the task\'s raw labels, then upload {output_path} as "COCO 1.0".')


def _write_label_studio(dataset: Dataset, output_path: Path, origin: Origin) -> None:
    directory = get_common_directory(dataset.paths)
    # Its storage must be a subdirectory of the document root.
    urls = [label_studio.build_local_url(path, directory.parent) for path in dataset.paths]
    model, config_path = origin["model"], list_output_files("label-studio", output_path)[1]
    version, names = f"cucssod-{model['role']}-{model['step']}", dataset.class_names
    if dataset.masks:
        config = label_studio.encode_config(list_region_classes(names).values(), "BrushLabels")
        tasks = label_studio.encode_mask_tasks(names, _iterate_upright_masks(dataset), urls, version)
    else:
        config, tasks = label_studio.encode_config(names), label_studio.encode_tasks(dataset, urls, version)
    write_bytes(config_path, config)
    write_bytes(output_path, tasks)
    log.info(
        "Start Label Studio with LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED=true and "
        f"LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT={directory.parent}. Give a project the labelling setup "
        f"{config_path} and a Local Files storage on {directory}, saved without syncing. Then import {output_path}. "
        "The server can reach every file below that root: if others use it, move the images to an empty directory."
    )


WRITERS: dict[Format, Callable[[Dataset, Path, Origin], None]] = {
    "yolo": _write_yolo,
    "cvat": _write_cvat,
    "label-studio": _write_label_studio,
}
