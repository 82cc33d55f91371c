"""Distributed and resumable inference over a dataset, for every task."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from cucssod.archives import get_file_stamp
from cucssod.data.dataset import Dataset
from cucssod.data.locate import locate_images
from cucssod.engine.device import DeviceContext
from cucssod.errors import InputError
from cucssod.inference.model_file import ModelMetadata
from cucssod.job import record_inputs
from cucssod.runs.model_lookup import find_model_file
from cucssod.tasks.prediction_cache import Columns, PredictionCache

log = logging.getLogger(__name__)
PIXELS_PER_CHUNK = 100_000_000  # about 15 seconds on two cores
MAX_IMAGES_PER_CHUNK = 500  # bounds the memory of the intermediate results of small images
ProgressCallback = Callable[[float], None]  # receives the completed fraction of the work
# The columns of the readable images, and the error message for the index of each unreadable image.
InferenceResult = tuple[Columns, dict[int, str]]
# Its arguments are a chunk of the dataset, the index of the chunk's first image, this process's shard, and a callback.
ShardFunction = Callable[[Dataset, int, slice, ProgressCallback | None], InferenceResult]


@dataclass(frozen=True)
class InferenceJob:
    """The arguments that `predict`, `pseudolabel` and `uncertainty` have in common."""

    run: Path
    dataset: Dataset
    out: Path
    hardware: DeviceContext
    classes: Sequence[str]
    advance: ProgressCallback | None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.seed < 0:
            raise InputError(f"--seed {self.seed}: use a number from 0 up.")

    def open_cache(self, output: Path, *options: object) -> PredictionCache:
        """Return the cache beside `output`. `options` are the task's arguments on which the results depend."""
        model, hardware = find_model_file(self.run), self.hardware
        key = (model.resolve(), get_file_stamp(model), hardware.device.type, hardware.precision, *options, self.seed)
        return PredictionCache(output, key)


def locate_inputs(dataset: Dataset, image_directories: Sequence[Path]) -> Dataset:
    """Locate the images of `dataset`, and record them and its masks as inputs before they are decoded."""
    dataset = locate_images(dataset, image_directories) if len(dataset) or not dataset.videos else dataset
    record_inputs(chain(dataset.paths, dataset.videos.values(), (mask.path for mask in dataset.masks)))
    return dataset


def check_min_score(score: float) -> None:
    if not 0 <= score < 1:
        raise InputError(f"--min-score {score}: use a score from 0 to below 1.")


def log_model_metadata(run: Path, metadata: ModelMetadata) -> None:
    log.info(f"Using the {metadata.role} of {run} ({metadata.method}, step {metadata.step}).")


def run_inference(
    infer: ShardFunction, dataset: Dataset, hardware: DeviceContext, advance: ProgressCallback | None, start: int = 0
) -> InferenceResult:
    """Run `infer` on one shard of `dataset` in each process, and return the whole result in all of them."""
    return _merge_results(hardware.run_sharded(lambda shard: infer(dataset, start, shard, advance)))


def run_resumable_inference(
    infer: ShardFunction,
    job: InferenceJob,
    image_size: int,
    cache: PredictionCache,
    list_files: Callable[[int], list[Path]] = lambda index: [],
) -> InferenceResult:
    """Call `run_inference` on each chunk of the job's dataset that `cache` lacks, and warn of unreadable images.

    `list_files` returns the files that `infer` writes for an image index. They are cached with the chunk's columns.
    """
    dataset, processes = job.dataset, job.hardware.processes
    chunk_size = max(1, min(MAX_IMAGES_PER_CHUNK, PIXELS_PER_CHUNK // image_size**2)) * processes.count
    results, cached_count = [], 0

    def report_progress(start: int, count: int, fraction: float) -> None:
        if job.advance:
            job.advance((start + fraction * count) / len(dataset))

    for start in range(0, len(dataset), chunk_size):
        indices = np.arange(start, min(start + chunk_size, len(dataset)))
        chunk, files = (
            dataset.select_images(indices),
            [path for index in indices.tolist() for path in list_files(index)],
        )
        key = ([(path, get_file_stamp(path)) for path in chunk.paths], chunk.sizes.tolist())
        errors: dict[int, str] = {}
        if (columns := processes.run_on_main_process(partial(cache.load_chunk, key, files))) is not None:
            cached_count += len(chunk)
        else:
            advance = partial(report_progress, start, len(chunk))
            columns, errors = run_inference(infer, chunk, job.hardware, advance, start)
            if chunk_size < len(dataset) and not errors:
                processes.run_on_main_process(partial(cache.save_chunk, key, columns, files))
        results.append((columns | {"image": columns["image"] + start}, {start + i: errors[i] for i in errors}))
    if cached_count:
        log.info(f"{cached_count} images were already done by an interrupted job.")
    columns, errors = _merge_results(results)
    if len(errors) == len(dataset):
        raise InputError(f"No image of {dataset.source} can be used. {errors[0]}")
    for message in errors.values():
        log.warning(f"Skipped: {message}")
    return columns, errors


def require_all_images[T](result: tuple[T, dict[int, str]]) -> T:
    """Return the first item of `result`. Raise InputError if an image was unreadable, which would distort a score."""
    if result[1]:
        raise InputError(next(iter(result[1].values())))
    return result[0]


def _merge_results(results: list[InferenceResult]) -> InferenceResult:
    """Concatenate `results`, and sort them by image index. Their columns are removed, which halves the peak memory."""
    tables = [columns for columns, _ in results if len(columns["image"])] or [results[0][0]]
    order = np.argsort(np.concatenate([table["image"] for table in tables]), kind="stable")
    merged = {name: np.concatenate([table.pop(name) for table in tables])[order] for name in list(tables[0])}
    return merged, dict(sorted(item for _, errors in results for item in errors.items()))
