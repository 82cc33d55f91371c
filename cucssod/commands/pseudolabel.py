"""The `pseudolabel` command."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import get_args

from cucssod.data.dataset import Dataset, TaskName
from cucssod.data.frame_export import export_frames, get_frame_directory
from cucssod.data.ground_truth import require_ground_truth
from cucssod.data.read import read_labeled, read_unlabeled
from cucssod.data.write import Format, check_servable
from cucssod.engine.device import open_device_context
from cucssod.errors import InputError
from cucssod.files import PathLike, Paths, as_paths
from cucssod.job import job_scope
from cucssod.outputs import declare_outputs
from cucssod.runs.training_record import find_training_images
from cucssod.tasks.base import LabelOptions
from cucssod.tasks.builtin import TASKS, read_model_task
from cucssod.tasks.detection.pseudo_labels import PseudolabelResult
from cucssod.tasks.inference import InferenceJob, ProgressCallback, check_min_score, locate_inputs
from cucssod.tasks.segmentation.pseudo_labels import MasksResult

log = logging.getLogger(__name__)


@job_scope()
def pseudolabel(
    run: PathLike,
    data: PathLike,
    *,
    out: PathLike,
    format: Format = "coco",
    keep_all: bool = False,
    val: PathLike | None = None,
    min_precision: float | None = None,
    min_score: float | None = None,
    overwrite: bool = False,
    seed: int = 0,
    images: Paths = (),
    classes: Sequence[str] = (),
    ignore: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    advance: ProgressCallback | None = None,
) -> PseudolabelResult | MasksResult:
    """Label the images of `data` with a run's model and filters.

    In the default `format`, a segmenter writes a directory of masks. `keep_all` also writes the candidates that the
    filters reject. The score threshold `min_score`, or the one that reaches `min_precision` on `val`, replaces the
    run's filters. The sampled frames of videos are written to a directory beside `out`.
    """
    run, data, out, directories = Path(run), Path(data), Path(out), as_paths(images)
    _check_options(format, val, min_precision, min_score)
    task, options = read_model_task(run), LabelOptions(format, keep_all, min_precision, min_score)
    outputs = task.declare_label_outputs(run, out, options)
    frame_directory = get_frame_directory(out)
    frame_outputs = declare_outputs(directories=[frame_directory])
    dataset = locate_inputs(read_unlabeled(data, images=directories), directories)
    if format == "label-studio" and not dataset.videos:
        check_servable(dataset)
    val_task_name: TaskName | None = "segmentation" if task is TASKS["segmentation"] else None
    val_set = read_labeled(Path(val), "val", directories, classes, ignore, task=val_task_name) if val else None
    val_set = val_set and locate_inputs(val_set, directories)
    if val_set and (val_task := TASKS[val_set.task]) is not task:
        raise InputError(f"--val {val} has {val_task.label_type}, unlike the model. Give data of its kind.")
    val_set = val_set and _drop_training_images(require_ground_truth(val_set, "--val"), run)
    with open_device_context(device, precision) as hardware:
        run_on_main = hardware.processes.run_on_main_process
        run_on_main(lambda: outputs.claim_paths(overwrite=overwrite))
        if dataset.videos and format != "yolo":  # A YOLO dataset has copies of its images.
            run_on_main(lambda: frame_outputs.claim_paths(overwrite=True))  # They may be those of an interrupted job.
            # Label Studio serves one directory.
            dataset = run_on_main(
                partial(export_frames, dataset, frame_directory, with_images=format == "label-studio")
            )
            log.info(f"The video frames are in {frame_directory}.")
        job = InferenceJob(run, dataset, out, hardware, classes, advance, seed)
        return task.write_pseudo_labels(job, options, val_set)


def _check_options(format: str, val: PathLike | None, min_precision: float | None, min_score: float | None) -> None:
    if format not in get_args(Format):
        raise InputError(f"--format {format} is unknown. Use one of: {', '.join(get_args(Format))}.")
    if min_score is not None:
        check_min_score(min_score)
        if min_precision is not None:
            raise InputError("--min-precision chooses the score threshold that --min-score sets. Give only one.")
    if min_precision is not None and not 0 < min_precision < 1:
        raise InputError(f"--min-precision {min_precision:g}: use a fraction between 0 and 1, such as 0.95.")
    if min_precision and not val:
        raise InputError("--min-precision is measured on labelled images that the model has not seen. Add --val.")


def _drop_training_images(val: Dataset, run: Path) -> Dataset:
    """Return `val` without the images that `run` was trained on, where its precision would be overstated."""
    is_trained = find_training_images(run, val)
    if is_trained[val.boxes.image].all():
        raise InputError(
            f"--val {val.source}: {run} was trained on these images or on near-duplicates, so its precision there "
            "would be overstated. Give labelled images that were no part of its training data."
        )
    if is_trained.any():
        log.warning(f"--val {val.source}: {is_trained.sum()} images that {run} was trained on are left out.")
    return val.select_subset(~is_trained)
