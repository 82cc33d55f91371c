"""review.html: the most uncertain predictions. The number of images is bounded, whatever the dataset size."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cucssod.data.active_learning import compute_image_entropy, compute_score_entropy, rank_within_groups
from cucssod.data.dataset import Annotations, Dataset
from cucssod.data.formats.coco import FORMAT_VERSION
from cucssod.data.images import ImageError
from cucssod.metrics.uncertainty import LabelErrorCandidate, UncertaintyAssessment
from cucssod.report.charts import build_line_chart
from cucssod.report.page import write_page
from cucssod.report.review_data import Record, ReviewData
from cucssod.report.thumbnails import DrawnBox, ThumbnailSpec, compute_crop, render_thumbnails

MAX_IMAGES, MAX_CROPS, MAX_LABEL_ERRORS, MAX_SELECTED = 96, 96, 96, 300
# The selected images share one budget and the others a second one, which bounds the size of the file.
PIXEL_BUDGET, MIN_IMAGE_PIXELS = 60_000_000, 640 * 480


@dataclass(frozen=True)
class Card:
    """An entry of a gallery: an image, or a crop around the `focus` boxes."""

    image_index: int
    caption: str
    focus: dict[str, np.ndarray]  # the xywh of each box, by its id in the image's record
    sort_keys: dict[str, float]  # a larger key means more uncertainty


def write_review_page(
    path: Path,
    predictions: Dataset,
    selected: np.ndarray,
    ground_truth: Dataset | None,
    assessment: UncertaintyAssessment | None,
) -> None:
    """Write the review page of a detector. `selected` has the indices of the images to label next."""
    predictions = predictions.with_classes(ground_truth.classes) if ground_truth else predictions
    data, entropies = ReviewData(predictions, ground_truth), compute_image_entropy(predictions)
    uncertain = np.argsort(-entropies, kind="stable")[:MAX_IMAGES]
    errors = assessment.label_errors[:MAX_LABEL_ERRORS] if assessment else []
    galleries = {
        "selected": [_build_image_card(predictions, i, entropies[i]) for i in selected[:MAX_SELECTED].tolist()],
        "label-errors": [_build_error_card(data, assessment, error) for error in errors if assessment],
        "images": [_build_image_card(predictions, index, entropies[index]) for index in uncertain.tolist()],
        "boxes": [_build_box_card(predictions, index) for index in _find_uncertain_boxes(predictions.boxes)],
    }
    images = _build_image_records(data, galleries)
    content = {
        "format": FORMAT_VERSION,
        "classes": [category._asdict() for category in predictions.classes],
        # The copies outlast the cache that holds a video's frames.
        "imageDirectories": [*data.list_image_directories(), str(path.absolute().with_name("selected"))],
        "minScore": float(predictions.boxes.score.min(initial=1)),
        "galleries": {name: _build_card_records(predictions, cards, images) for name, cards in galleries.items()},
        "groundTruth": data.build_ground_truth_records(),
    }
    points = [(score_bin.score, score_bin.precision) for score_bin in (assessment.reliability if assessment else ())]
    write_page(
        path,
        "review.html",
        title=predictions.source.resolve().name,
        content=content,
        images=images.values(),
        counts={"images": len(predictions), "boxes": len(predictions.boxes), "selected": len(selected)},
        assessment=assessment,
        reliability=build_line_chart({"measured": points, "ideal": [(0, 0), (1, 1)]}, 1, 1),
    )


def write_mask_review_page(path: Path, heat_maps: Dataset, uncertainties: np.ndarray, selected: np.ndarray) -> None:
    """Write the review page of a segmenter. `uncertainties` [N] is the mean CUC of each image."""

    def build_image_spec(index: int) -> ThumbnailSpec:
        return ThumbnailSpec(index, [], f"CUC {uncertainties[index]:.5f}", is_full_image=True)

    order = np.argsort(-uncertainties, kind="stable")
    galleries = {
        title: render_thumbnails(heat_maps, list(map(build_image_spec, indices[:MAX_IMAGES].tolist())))
        for title, indices in {"Label these next": selected, "Most uncertain images": order}.items()
        if len(indices)
    }
    counts = {"images": len(heat_maps), "selected": len(selected)}
    write_page(path, "mask_review.html", title=heat_maps.source.resolve().name, galleries=galleries, **counts)


def _find_uncertain_boxes(boxes: Annotations) -> list[int]:
    """Return the indices of boxes of high CUC. The classes are interleaved, so that each can be filtered for."""
    indices = np.lexsort((boxes.label, rank_within_groups(boxes.label, -boxes.uncertainty)))[:MAX_CROPS]
    return indices[np.argsort(-boxes.uncertainty[indices])].tolist()


def _build_image_card(predictions: Dataset, index: int, entropy: float) -> Card:
    return Card(index, f"entropy {entropy:.2f}", {}, _build_sort_keys(predictions.get_image_boxes(index), entropy))


def _build_box_card(predictions: Dataset, index: int) -> Card:
    box = predictions.boxes[index : index + 1]
    position = np.searchsorted(predictions.get_box_indices(image_index := int(box.image[0])), index)
    caption = f"{predictions.classes[box.label[0]].name} {box.score[0]:.2f} · CUC {box.uncertainty[0]:.3f}"
    sort_keys = _build_sort_keys(box, compute_score_entropy(box)[0])
    return Card(image_index, caption, {f"prediction-{position}": box.xywh[0]}, sort_keys)


def _build_error_card(data: ReviewData, assessment: UncertaintyAssessment, error: LabelErrorCandidate) -> Card:
    focus, descriptions = {}, []
    for kind, boxes, index in (
        ("prediction", assessment.matches.predictions, error.prediction_index),
        ("label", assessment.matches.ground_truth, error.target_index),
    ):
        if index >= 0:
            image_index = data.labeled_indices[boxes.image[index]]
            focus[f"{kind}-{index - np.searchsorted(boxes.image, boxes.image[index])}"] = boxes.xywh[index]
            name = data.predictions.classes[boxes.label[index]].name
            descriptions.append(f"label: {name}" if kind == "label" else f"model: {name} {boxes.score[index]:.2f}")
    return Card(image_index, " · ".join([error.cause, *descriptions]), focus, {})


def _build_sort_keys(boxes: Annotations, entropy: float) -> dict[str, float]:
    measures = {"cuc": boxes.uncertainty, "jitter": boxes.box_uncertainty, "score": 1 - boxes.score}
    sort_keys = {name: round(float(values.max(initial=0)), 5) for name, values in measures.items()}
    return sort_keys | {"entropy": round(float(entropy), 4)}


def _build_image_records(data: ReviewData, galleries: dict[str, list[Card]]) -> dict[int, Record]:
    """Return the record of each readable image that a card shows, by image index."""
    focused_ids, records = defaultdict[int, set[str]](set), {}
    for card in (card for cards in galleries.values() for card in cards):
        focused_ids[card.image_index].update(card.focus)
    selected = [card.image_index for card in galleries["selected"]]
    for indices in (selected, sorted(focused_ids.keys() - selected)):
        for index in indices:
            with suppress(ImageError):
                max_pixels = max(MIN_IMAGE_PIXELS, PIXEL_BUDGET / len(indices))
                records[index] = data.build_image_record(index, max_pixels, focused_ids[index])
    return records


def _build_card_records(predictions: Dataset, cards: list[Card], images: dict[int, Record]) -> list[Record]:
    records: list[Record] = []
    for card in (card for card in cards if card.image_index in images):
        records.append({"image": card.image_index, "caption": card.caption, "sortKeys": card.sort_keys})
        records[-1]["focus"] = list(card.focus)
        if boxes := [DrawnBox(xywh.tolist(), False) for xywh in card.focus.values()]:
            records[-1]["crop"] = np.concatenate(compute_crop(boxes, predictions.sizes[card.image_index])).tolist()
            # A small object would be blurred in the downscaled image.
            if images[card.image_index]["isDownscaled"]:
                for thumbnail in render_thumbnails(predictions, [ThumbnailSpec(card.image_index, boxes, "")]):
                    records[-1]["cropUrl"] = thumbnail.url
    return records
