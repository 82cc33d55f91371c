"""The `uncertainty` command."""

from collections.abc import Sequence
from pathlib import Path

from cucssod.data.dataset import Dataset
from cucssod.data.read import read_unlabeled
from cucssod.data.validation import find_identical_files
from cucssod.engine.device import open_device_context
from cucssod.errors import InputError
from cucssod.files import PathLike, Paths, as_paths
from cucssod.job import job_scope
from cucssod.outputs import PAGE_SIGNATURE, declare_outputs
from cucssod.tasks.base import HEAT_MAPS, REVIEW_FILES
from cucssod.tasks.builtin import read_model_task
from cucssod.tasks.detection.review import UncertaintyResult
from cucssod.tasks.inference import InferenceJob, ProgressCallback, check_min_score, locate_inputs
from cucssod.tasks.segmentation.review import MaskUncertaintyResult


@job_scope()
def uncertainty(
    run: PathLike,
    data: PathLike,
    *,
    out: PathLike,
    select: int = 0,
    exclude: Paths = (),
    min_score: float = 0.25,
    overwrite: bool = False,
    seed: int = 0,
    images: Paths = (),
    classes: Sequence[str] = (),
    device: str = "auto",
    precision: str = "auto",
    advance: ProgressCallback | None = None,
) -> UncertaintyResult | MaskUncertaintyResult:
    """Measure each detection above `min_score`, rank the images by uncertainty, and `select` some to label next.

    Where `data` has labels, they are compared with the detections. The images of `exclude` are left out.
    A segmenter writes a heat map of each image instead.
    """
    run, out, directories = Path(run), Path(out), as_paths(images)
    check_min_score(min_score)
    if select < 0:
        raise InputError(f"--select {select}: give the number of images to label next.")
    files = [out / name for name in REVIEW_FILES]
    outputs = declare_outputs(files, [out / "selected", out / HEAT_MAPS], PAGE_SIGNATURE)
    task = read_model_task(run)
    dataset = task.read_review_dataset(Path(data), directories, classes)
    dataset, _ = exclude_images(dataset, as_paths(exclude), directories)
    with open_device_context(device, precision) as hardware:
        hardware.processes.run_on_main_process(lambda: outputs.claim_paths(overwrite=overwrite))
        return task.write_review(InferenceJob(run, dataset, out, hardware, classes, advance, seed), select, min_score)


def exclude_images(
    dataset: Dataset, exclude: Sequence[Path], directories: Sequence[Path]
) -> tuple[Dataset, list[Dataset]]:
    """Return `dataset` without the files that equal an image of `exclude`, and the datasets at those paths."""
    if excluded := [locate_inputs(read_unlabeled(path, images=directories), directories) for path in exclude]:
        is_excluded = find_identical_files(dataset.paths, [path for other in excluded for path in other.paths])
        if is_excluded.all():
            raise InputError(f"--exclude leaves no image of {dataset.source}. Give images that are not labelled yet.")
        dataset = dataset.select_subset(~is_excluded)
    return dataset, excluded
