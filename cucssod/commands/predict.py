"""The `predict` command."""

from collections.abc import Sequence
from pathlib import Path

from cucssod.data.read import read_unlabeled
from cucssod.engine.device import open_device_context
from cucssod.files import PathLike, Paths, as_paths
from cucssod.job import job_scope
from cucssod.tasks.builtin import read_model_task
from cucssod.tasks.detection.pseudo_labels import PredictResult
from cucssod.tasks.inference import InferenceJob, ProgressCallback, check_min_score, locate_inputs
from cucssod.tasks.segmentation.pseudo_labels import MasksResult


@job_scope()
def predict(
    run: PathLike,
    data: PathLike,
    *,
    out: PathLike,
    min_score: float = 0.5,
    draw: bool = True,
    overwrite: bool = False,
    images: Paths = (),
    classes: Sequence[str] = (),
    device: str = "auto",
    precision: str = "auto",
    advance: ProgressCallback | None = None,
) -> PredictResult | MasksResult:
    """Write the detections above `min_score` in an image, a directory or a dataset, and each image with them drawn on.

    A segmenter writes a mask for each image instead. Every frame of a video is predicted, and drawn into a video.
    """
    check_min_score(min_score)
    task, directories = read_model_task(Path(run)), as_paths(images)
    outputs = task.declare_prediction_outputs(Path(out))
    dataset = locate_inputs(read_unlabeled(Path(data), images=directories, samples_videos=False), directories)
    with open_device_context(device, precision) as hardware:
        hardware.processes.run_on_main_process(lambda: outputs.claim_paths(overwrite=overwrite))
        job = InferenceJob(Path(run), dataset, Path(out), hardware, classes, advance)
        return task.write_predictions(job, min_score, draw)
