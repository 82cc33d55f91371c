"""The page section that shows the scores and the errors of a segmenter."""

from dataclasses import dataclass

import numpy as np

from cucssod.data.dataset import Dataset
from cucssod.data.masks import get_voc_palette
from cucssod.metrics.iou import IouAccumulator, MaskScores
from cucssod.report.evaluation import MAX_CONFUSION_CLASSES
from cucssod.report.overlays import colorize_mask
from cucssod.report.thumbnails import Thumbnail, ThumbnailSpec, render_thumbnails


@dataclass(frozen=True)
class MaskEvaluation:
    scores: MaskScores
    image_count: int
    colors: dict[str, str]  # the CSS colour of each class
    confusion: list[tuple[str, list[int]]]  # a row per ground-truth class, in percent of its pixels
    worst_images: list[Thumbnail]  # each image twice: with the ground truth, and with the prediction


def describe_masks(ground_truth: Dataset, accumulator: IouAccumulator) -> MaskEvaluation:
    class_names, confusion = ground_truth.class_names, accumulator.confusion
    pixel_counts = confusion.sum(axis=1)
    labels = sorted(label for label in np.argsort(-pixel_counts)[:MAX_CONFUSION_CLASSES] if pixel_counts[label])
    percentages = [(100 * confusion[label, labels] / pixel_counts[label]).round().astype(int) for label in labels]
    colors = {name: f"#{color.tobytes().hex()}" for name, color in zip(class_names, get_voc_palette(), strict=False)}
    specs = [
        ThumbnailSpec(index, [], caption, is_full_image=True, overlay=colorize_mask(mask))
        for error_rate, index, prediction in accumulator.worst_images
        for caption, mask in (
            ("ground truth", ground_truth.read_mask(index)),
            (f"prediction: {error_rate:.0%} wrong", prediction),
        )
    ]
    return MaskEvaluation(
        accumulator.compute_scores(class_names),
        len(ground_truth),
        colors | {class_names[0]: "none"},
        [(class_names[label], row.tolist()) for label, row in zip(labels, percentages, strict=True)],
        render_thumbnails(ground_truth, specs),
    )
