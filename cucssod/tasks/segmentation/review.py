"""The `uncertainty` command for a segmenter: heat maps of CUC, and the images ranked by it."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path

import numpy as np

from cucssod.data.active_learning import select_mask_images
from cucssod.data.copies import build_output_names, copy_images
from cucssod.data.dataset import Dataset
from cucssod.data.read import read_unlabeled
from cucssod.files import remove_output
from cucssod.inference.segmentation import SegmentationPrediction
from cucssod.report.overlays import render_heat_map, write_overlay
from cucssod.report.review_page import write_mask_review_page
from cucssod.report.tables import write_csv
from cucssod.tasks.base import HEAT_MAPS
from cucssod.tasks.inference import InferenceJob, locate_inputs, run_resumable_inference
from cucssod.tasks.segmentation.predictor import SegmenterRunner
from cucssod.tasks.segmentation.pseudo_labels import open_shared_directory

MEASURES = ("mean_confidence", "accepted_share", "is_uniform")  # followed by each class's term of the mean uncertainty


@dataclass(frozen=True)
class ImageUncertainty:
    rank: int
    file_name: str
    mean_uncertainty: float  # CUC, over the pixels
    mean_confidence: float
    accepted_share: float  # of the pixels, by the run's rule
    heat_map: str  # below the output directory


@dataclass(frozen=True)
class MaskUncertaintyResult:
    images: int
    mean_uncertainty: float
    most_uncertain: list[ImageUncertainty]  # the first ten rows of the ranking
    page: Path
    ranking: Path
    heat_maps: Path
    selected: list[str]  # the images to label next, in order
    skipped: list[str]  # unreadable images


def read_review_dataset(data: Path, directories: Sequence[Path], classes: Sequence[str]) -> Dataset:
    """Return the images of `data`. The review of a segmenter uses no labels."""
    return locate_inputs(read_unlabeled(data, "train", directories), directories)


def write_review(job: InferenceJob, select: int, min_score: float) -> MaskUncertaintyResult:
    """Rank the images by mean CUC, and `select` some. `min_score` applies only to boxes."""
    model, metadata = SegmenterRunner.from_run(job.run, job.hardware, job.classes)
    dataset, out, rule = job.dataset, job.out, metadata.rule
    cache = job.open_cache(out / HEAT_MAPS, rule, model.class_names, MEASURES)
    names, class_count = build_output_names(dataset.paths, ".jpg"), len(model.classes)
    page, table = out / "review.html", out / "images.csv"
    with open_shared_directory(out / HEAT_MAPS, model.hardware) as directory:

        def write_heat_map(prediction: SegmentationPrediction) -> np.ndarray:
            """Write the image's heat map, and return its MEASURES."""
            write_overlay(
                directory / names[prediction.row], dataset, prediction.row, render_heat_map(prediction.uncertainty)
            )
            labels, uncertainty = prediction.labels, prediction.uncertainty
            by_class = np.bincount(labels.ravel(), uncertainty.ravel(), class_count) / labels.size
            accepted_fraction = np.mean(prediction.get_accepted_labels(rule) == labels)
            return np.array([prediction.confidence.mean(), accepted_fraction, np.ptp(labels) == 0, *by_class])

        infer = model.build_shard_function(write_heat_map, rule.dropout, job.seed)
        columns, errors = run_resumable_inference(
            infer, job, int(metadata.views.size), cache, lambda i: [directory / names[i]]
        )
    indices, measures = columns["image"], columns["values"]
    class_uncertainties, is_uniform = measures[:, len(MEASURES) :], measures[:, MEASURES.index("is_uniform")] > 0
    completed, uncertainties = dataset.select_images(indices), class_uncertainties.sum(axis=1)
    order = np.argsort(-uncertainties, kind="stable")
    maps = [Path(HEAT_MAPS, names[index]).as_posix() for index in indices]
    statistics = np.column_stack([uncertainties, measures[:, :2]]).round(8).tolist()
    rows = list(zip(completed.file_names, *zip(*statistics, strict=True), maps, strict=True))
    ranking = [ImageUncertainty(rank, *rows[index]) for rank, index in enumerate(order, 1)]
    selected_indices = select_mask_images(class_uncertainties, is_uniform, select, job.seed)

    def write_files() -> None:
        remove_output(out / "selected")
        write_csv(table, [field.name for field in fields(ImageUncertainty)], map(astuple, ranking))
        if select:
            copy_images(completed.paths, selected_indices, out / "selected")
        heat_maps = replace(completed, paths=[str(out / name) for name in maps])
        write_mask_review_page(page, heat_maps, uncertainties, selected_indices)
        cache.clear_chunks()

    model.hardware.processes.run_on_main_process(write_files)
    skipped = [dataset.file_names[index] for index in errors]
    selected = [completed.file_names[index] for index in selected_indices]
    return MaskUncertaintyResult(
        len(completed), float(uncertainties.mean()), ranking[:10], page, table, out / HEAT_MAPS, selected, skipped
    )
