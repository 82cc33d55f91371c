"""The `select` command."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cucssod.archives import get_file_stamp
from cucssod.commands.uncertainty import exclude_images, uncertainty
from cucssod.data.active_learning import find_unlabeled_images, sample_candidates, select_typical_images
from cucssod.data.copies import copy_images
from cucssod.data.dataset import Dataset, concatenate_datasets
from cucssod.engine.device import open_device_context
from cucssod.errors import InputError
from cucssod.files import PathLike, Paths, as_paths
from cucssod.inference.embedding import embed_shard
from cucssod.job import job_scope, record_input
from cucssod.models.image_encoder import INPUT_SIDE, ImageEncoder, find_encoder_weights
from cucssod.outputs import declare_outputs
from cucssod.tasks.detection.review import read_review_dataset
from cucssod.tasks.inference import InferenceJob, InferenceResult, ProgressCallback, run_resumable_inference
from cucssod.tasks.prediction_cache import PredictionCache

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SelectResult:
    images: int  # in the data, less the excluded ones
    selected: list[str]  # the images to label next, in order
    directory: Path  # has their copies
    page: Path | None  # the review page, which needs a run
    skipped: list[str]  # unreadable images


@job_scope()
def select(
    data: PathLike,
    *,
    count: int,
    out: PathLike,
    run: PathLike | None = None,
    exclude: Paths = (),
    weights: PathLike | None = None,
    overwrite: bool = False,
    seed: int = 0,
    images: Paths = (),
    classes: Sequence[str] = (),
    device: str = "auto",
    precision: str = "auto",
    advance: ProgressCallback | None = None,
) -> SelectResult:
    """Copy the `count` images of `data` to label next into `out`/selected.

    Without `run`, they are typical and varied by their DINOv2 embeddings, and unlike the labelled images and those of
    `exclude`. `weights` is a local file of that encoder. With `run`, this is `uncertainty` with `select=count`.
    """
    directory, directories = Path(out, "selected"), as_paths(images)
    if count < 1:
        raise InputError(f"--count {count}: give the number of images to label, from 1 up.")
    if seed < 0:
        raise InputError(f"--seed {seed}: use a number from 0 up.")
    if run is not None:
        if weights is not None:
            raise InputError("--weights is for DINOv2, which --run does not use. Give only one of the two options.")
        review = uncertainty(
            run, data, out=out, select=count, exclude=exclude, overwrite=overwrite, seed=seed, images=images,
            classes=classes, device=device, precision=precision, advance=advance,
        )  # fmt: skip
        return SelectResult(review.images, review.selected, directory, review.page, review.skipped)

    outputs = declare_outputs(directories=[directory])
    dataset = read_review_dataset(Path(data), directories, classes)
    is_unlabeled = find_unlabeled_images(dataset)
    is_unlabeled |= not is_unlabeled.any()
    pool, excluded = exclude_images(dataset.select_subset(is_unlabeled), as_paths(exclude), directories)
    labeled = concatenate_datasets([part.drop_labels() for part in (dataset.select_subset(~is_unlabeled), *excluded)])
    candidates, labeled_indices = (sample_candidates(np.arange(len(part)), count, seed) for part in (pool, labeled))
    if len(candidates) < len(pool):
        log.info(f"Selecting from a random sample of {len(candidates)} of the {len(pool)} images.")
    samples = concatenate_datasets(
        [pool.select_images(candidates).drop_labels(), labeled.select_images(labeled_indices)]
    )
    with open_device_context(device, precision) as hardware:
        run_on_main = hardware.processes.run_on_main_process
        run_on_main(lambda: outputs.claim_paths(overwrite=overwrite))
        record_input(weights_file := run_on_main(lambda: find_encoder_weights(weights)))
        cache = PredictionCache(directory, (get_file_stamp(weights_file), hardware.device.type, hardware.precision))
        job = InferenceJob(weights_file, samples, Path(out), hardware, (), advance)
        indices, embeddings = _embed_images(job, cache)
        is_candidate = indices < len(candidates)
        if not len(readable := candidates[indices[is_candidate]]):
            raise InputError(f"No unlabelled image of {data} can be read. Check the files.")
        selected = readable[select_typical_images(embeddings[is_candidate], count, embeddings[~is_candidate])]
        run_on_main(lambda: copy_images(pool.paths, selected, directory))
        run_on_main(cache.clear_chunks)
    names, skipped = ([pool.file_names[i] for i in part] for part in (selected, np.setdiff1d(candidates, readable)))
    return SelectResult(len(pool) - len(skipped), names, directory, None, skipped)


def _embed_images(job: InferenceJob, cache: PredictionCache) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices [N] and the embeddings [N, D] of the readable images. `job.run` is the weights file."""
    encoder = ImageEncoder(job.run).to(job.hardware.device)

    def infer_shard(chunk: Dataset, start: int, shard: slice, advance: ProgressCallback | None) -> InferenceResult:
        return embed_shard(encoder, chunk, shard, advance)

    # A transformer's pixel costs several times a detector's, so the chunks are those of a larger image size.
    columns, _ = run_resumable_inference(infer_shard, job, 4 * INPUT_SIDE, cache)
    return columns["image"], columns["embedding"]
