"""The images and boxes that the review page embeds, as the JSON records that its script reads."""

import hashlib
import os
from collections.abc import Collection
from typing import Any

import numpy as np
from PIL import Image

from cucssod.archives import get_file_stamp
from cucssod.data.copies import get_relative_names
from cucssod.data.dataset import Annotations, Dataset
from cucssod.data.images import read_image
from cucssod.metrics.label_quality import CORRECT, ON_CROWD, match_image_predictions
from cucssod.metrics.uncertainty import MISPLACED_BOX_IOU, SEPARATE_OBJECT_IOU
from cucssod.report.thumbnails import encode_data_url

Record = dict[str, Any]
MAX_EMBEDDED_LABELS = 200_000  # above it, the page offers no download of the whole ground truth


class ReviewData:
    """Image indices refer to `predictions`. `ground_truth` has some of its images, and the same classes."""

    def __init__(self, predictions: Dataset, ground_truth: Dataset | None) -> None:
        self.predictions, self.ground_truth = predictions, ground_truth
        self.names = get_relative_names(predictions.paths)
        indices = {image_id: index for index, image_id in enumerate(predictions.image_ids)}
        self.labeled_indices = [indices[image_id] for image_id in (ground_truth.image_ids if ground_truth else ())]
        self._ground_truth_indices = {index: position for position, index in enumerate(self.labeled_indices)}

    def list_image_directories(self) -> list[str]:
        """Return the absolute base directories of `names`, so that a downloaded file is valid in any directory."""
        paths = map(os.path.abspath, self.predictions.paths)
        return list(dict.fromkeys(path[: -len(name)] for path, name in zip(paths, self.names, strict=True)))

    def build_image_record(self, index: int, max_pixels: float, focused_ids: Collection[str]) -> Record:
        """Return an image, downscaled to `max_pixels`, with its boxes. Raise ImageError if it is unreadable."""
        path, size = self.predictions.paths[index], self.predictions.sizes[index]
        scale = min(1.0, float(np.sqrt(max_pixels / size.prod())))
        image = Image.fromarray(read_image(path, size.tolist(), scale))
        image = image.resize(tuple((size * scale).round().clip(min=1).astype(int).tolist()), reducing_gap=2)
        boxes = self._build_box_records(index, focused_ids)
        identity = (os.path.abspath(path), get_file_stamp(path), self.predictions.class_names, boxes)
        return {
            "key": hashlib.sha256(ascii(identity).encode()).hexdigest()[:24],  # of its decisions in local storage
            "index": index,
            "name": self.names[index],
            "size": size.tolist(),
            "url": encode_data_url(image),
            "isDownscaled": scale < 1,
            "isLabeled": index in self._ground_truth_indices,
            "boxes": boxes,
        }

    def _build_box_records(self, index: int, focused_ids: Collection[str]) -> list[Record]:
        """Return the labels and the predictions, less those that agree with a label and are not in `focused_ids`."""
        predictions = self.predictions.get_image_boxes(index)
        columns = zip(predictions.xywh.round(2).tolist(), predictions.label.tolist(), predictions.score, strict=True)
        records: list[Record] = [
            {"id": f"prediction-{position}", "xywh": xywh, "label": label, "score": round(float(score), 4)}
            for position, (xywh, label, score) in enumerate(columns)
        ]
        if self.ground_truth is None or index not in self._ground_truth_indices:
            return records
        labels = self.ground_truth.get_image_boxes(self._ground_truth_indices[index])
        matches = match_image_predictions(labels, predictions)
        for position in np.flatnonzero((matches.iou >= SEPARATE_OBJECT_IOU) & (matches.outcome != ON_CROWD)):
            records[position]["replaces"] = f"label-{matches.target_index[position]}"
        agrees = (matches.outcome == CORRECT) & (matches.iou >= MISPLACED_BOX_IOU) | (matches.outcome == ON_CROWD)
        label_records = [
            {"id": f"label-{position}", "state": "accepted", **record}
            for position, record in enumerate(_build_label_records(labels))
        ]
        return label_records + [
            record for record, is_redundant in zip(records, agrees, strict=True)
            if not is_redundant or record["id"] in focused_ids
        ]  # fmt: skip

    def build_ground_truth_records(self) -> list[Record] | None:
        """Return every labelled image with its labels, so that the page can apply the corrections to all of them."""
        if self.ground_truth is None or len(self.ground_truth.boxes) > MAX_EMBEDDED_LABELS:
            return None
        images: list[Record] = [
            {"index": index, "name": self.names[index], "size": size, "boxes": []}
            for index, size in zip(self.labeled_indices, self.ground_truth.sizes.tolist(), strict=True)
        ]
        labels = self.ground_truth.boxes
        for position, record in zip(labels.image.tolist(), _build_label_records(labels), strict=True):
            images[position]["boxes"].append(record)
        return images


def _build_label_records(labels: Annotations) -> list[Record]:
    """Return each label's box and class, and under `flags` the COCO keys that a download must keep."""
    columns = zip(labels.xywh.round(2).tolist(), labels.label.tolist(), strict=True)
    records: list[Record] = [{"xywh": xywh, "label": label} for xywh, label in columns]
    for position in np.flatnonzero(labels.crowd | labels.ignored | (labels.visible < 1)):
        flags = {"iscrowd": int(labels.crowd[position]), "ignore": int(labels.ignored[position])}
        records[position]["flags"] = flags | {"vis_ratio": float(labels.visible[position])}
    return records
