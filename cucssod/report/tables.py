"""CSV tables of uncertainty per image and per box, and of probable label errors."""

import csv
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np

from cucssod.data.active_learning import compute_image_entropy
from cucssod.data.dataset import Dataset
from cucssod.files import open_atomic
from cucssod.metrics.uncertainty import UncertaintyAssessment

MEASURES = ("score", "uncertainty", "box_uncertainty")
ROWS_PER_CHUNK = 10_000


@dataclass(frozen=True)
class RankedImage:
    rank: int
    file_name: str
    image_id: int | str
    boxes: int
    doubt: float
    max_uncertainty: float
    mean_uncertainty: float
    max_box_uncertainty: float
    max_score: float


def rank_images(predictions: Dataset) -> list[RankedImage]:
    """Return the images in descending order of entropy (the `doubt` column). Images without boxes come last."""
    boxes = predictions.boxes

    def reduce_per_image(reduction: np.ufunc, values: np.ndarray) -> np.ndarray:
        result = np.zeros(len(predictions))
        reduction.at(result, boxes.image, values)
        return result

    counts = predictions.image_counts
    max_uncertainty = reduce_per_image(np.maximum, boxes.uncertainty)
    mean_uncertainty = reduce_per_image(np.add, boxes.uncertainty) / np.maximum(counts, 1)
    maxima = [reduce_per_image(np.maximum, values) for values in (boxes.box_uncertainty, boxes.score)]
    measures = (
        np.column_stack([entropies := compute_image_entropy(predictions), max_uncertainty, mean_uncertainty, *maxima])
        .round(8)
        .tolist()
    )
    return [
        RankedImage(
            rank, predictions.file_names[index], predictions.image_ids[index], int(counts[index]), *measures[index]
        )
        for rank, index in enumerate(np.lexsort((counts == 0, -entropies)).tolist(), 1)
    ]


def write_ranking(path: Path, ranking: Sequence[RankedImage]) -> None:
    write_csv(path, [field.name for field in fields(RankedImage)], (vars(row).values() for row in ranking))


def write_box_table(path: Path, predictions: Dataset) -> None:
    """Write one row per box. Text is encoded once per image or class, and the numbers by msgspec, a chunk at a time."""
    header = ["file_name", "image_id", "class", "category_id", "x", "y", "width", "height", *MEASURES, "accepted"]
    image_cells = list(map(_encode_cells, zip(predictions.file_names, predictions.image_ids, strict=True)))
    class_cells = [_encode_cells((category.name, category.id)) for category in predictions.classes]
    order = np.argsort(predictions.boxes.image, kind="stable")
    with open_atomic(path) as file:
        file.write(_encode_cells(header) + b"\r\n")
        for start in range(0, len(order), ROWS_PER_CHUNK):
            boxes = predictions.boxes[order[start : start + ROWS_PER_CHUNK]]
            numbers = np.column_stack([boxes.xywh.round(2), *(getattr(boxes, name).round(8) for name in MEASURES)])
            number_cells = msgspec.json.encode(numbers.tolist())[2:-2].replace(b"null", b"nan").split(b"],[")
            rows = zip(boxes.image.tolist(), boxes.label.tolist(), number_cells, boxes.accepted.tolist(), strict=True)
            file.writelines(
                b"%b,%b,%b,%a\r\n" % (image_cells[image], class_cells[label], cells, is_accepted)
                for image, label, cells, is_accepted in rows
            )


def write_label_errors(path: Path, ground_truth: Dataset, assessment: UncertaintyAssessment) -> None:
    """Write one row per probable label error. The box is the label's, or the prediction's for a missing label."""
    predictions, targets = assessment.matches.predictions, assessment.matches.ground_truth
    class_names, rows = ground_truth.class_names, []
    for rank, error in enumerate(assessment.label_errors, 1):
        has_target, has_prediction = error.target_index >= 0, error.prediction_index >= 0
        boxes, index = (targets, error.target_index) if has_target else (predictions, error.prediction_index)
        box_cells = (ground_truth.file_names[boxes.image[index]], *boxes.xywh[index].round(2).tolist())
        label_cells = (int(targets.id[index]), class_names[targets.label[index]]) if has_target else ("", "")
        model_cells = (
            (
                class_names[predictions.label[error.prediction_index]],
                round(predictions.score[error.prediction_index], 4),
            )
            if has_prediction
            else ("", "")
        )
        rows.append((rank, error.cause, round(error.likelihood, 4), *box_cells, *label_cells, *model_cells))
    header = ["rank", "cause", "likelihood", "file_name", "x", "y", "width", "height"]
    write_csv(path, [*header, "label_id", "label_class", "model_class", "model_score"], rows)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    with open_atomic(path) as file:
        file.writelines(_encode_cells(row) + b"\r\n" for row in chain([header], rows))


def _encode_cells(cells: Iterable[object]) -> bytes:
    """Return consecutive cells of a row, without a line terminator."""
    csv.writer(text := io.StringIO()).writerow(map(_escape_formula, cells))
    return text.getvalue().removesuffix("\r\n").encode(errors="replace")


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text such as =1+1, which a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
