"""The `split` command."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import numpy as np

from cucssod.data.dataset import Dataset, TaskName
from cucssod.data.duplicates import compute_signatures, group_duplicates
from cucssod.data.formats.coco_writer import CocoSubsets, ConvertedSubsets
from cucssod.data.label_types import encode_subset, select_box_images
from cucssod.data.locate import find_files, rank_image_directories
from cucssod.data.names import get_base_name
from cucssod.data.read import parse_data_argument, read_labeled
from cucssod.data.splits import Protocol, select_labeled_subset
from cucssod.errors import InputError
from cucssod.files import PathLike, Paths, as_paths, fit_file_name, write_bytes
from cucssod.job import job_scope
from cucssod.outputs import SPLIT_SIGNATURE, Outputs, declare_outputs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Split:
    fold: int
    percent: float
    labeled: Path
    unlabeled: Path
    labeled_images: int
    unlabeled_images: int
    boxes: int
    missing_classes: list[str]  # in the data, but not among the labelled images


@dataclass(frozen=True)
class SplitResult:
    protocol: str
    splits: list[Split]


@job_scope()
def split(
    data: PathLike,
    *,
    out: PathLike,
    percents: Sequence[float] = (1, 5, 10),
    folds: Sequence[int] = (1,),
    protocol: Protocol = "cover",
    overwrite: bool = False,
    images: Paths = (),
    classes: Sequence[str] = (),
    ignore: int | None = None,
    task: TaskName | None = None,
) -> SplitResult:
    """Write a labelled and an unlabelled JSON file into `out` for each fold and percent."""
    _check_options(percents, folds, protocol)
    output_paths = {
        (fold, percent): _get_output_paths(Path(data), Path(out), fold, percent)
        for fold in folds
        for percent in percents
    }
    outputs = [declare_outputs([path], signature=SPLIT_SIGNATURE) for pair in output_paths.values() for path in pair]
    dataset = read_labeled(Path(data), "train", as_paths(images), classes, ignore, task=task)
    dataset = replace(dataset, image_directories=rank_image_directories(dataset, as_paths(images)))
    copies_records = dataset.format == "coco" and not classes and not dataset.masks
    subsets = CocoSubsets(dataset) if copies_records else ConvertedSubsets(dataset)
    if dataset.unannotated_images:
        log.warning(f"{len(dataset.unannotated_images)} images of {data} have no label file, and are in neither part.")
    needs_groups = protocol == "cover" and any(percent < 100 for percent in percents)
    groups = _group_images(dataset, as_paths(images)) if needs_groups else None
    splits = []
    files: dict[Path, tuple[np.ndarray, bool, dict[str, object]]] = {}
    for fold in dict.fromkeys(folds):
        for percent in dict.fromkeys(percents):
            mask = select_labeled_subset(dataset, percent, fold, protocol, groups)
            if not mask.any():
                raise InputError(f"--percent {percent:g} of {len(dataset)} images is no image. Give a larger percent.")
            labeled, unlabeled = output_paths[fold, percent]
            origin: dict[str, object] = {"protocol": protocol, "fold": fold, "percent": float(percent)}
            files |= {labeled: (mask, True, origin), unlabeled: (~mask, False, origin)}
            labels = dataset.boxes.label[mask[dataset.boxes.image]]
            missing = [dataset.classes[label].name for label in np.setdiff1d(dataset.boxes.label, labels)]
            count, boxes = int(mask.sum()), int(mask[select_box_images(dataset).boxes.image].sum())
            splits.append(Split(fold, percent, labeled, unlabeled, count, len(mask) - count, boxes, missing))

    def encode_file(path: Path) -> bytes:
        return encode_subset(dataset, subsets, path, *files[path])

    # Repeating a split is harmless, so an unchanged file needs no --overwrite.
    for output in outputs:
        output.acquire_locks()
    changed = [path for path in files if not (path.is_file() and path.read_bytes() == encode_file(path))]
    Outputs(changed).claim_paths(overwrite=overwrite)
    for path in changed:
        write_bytes(path, encode_file(path))
    return SplitResult(protocol, splits)


def _group_images(dataset: Dataset, image_directories: Sequence[Path]) -> np.ndarray:
    """Return [N] the group of near-duplicates of each image. An image whose file is absent is a group of its own."""
    all_paths = find_files(dataset, image_directories).paths
    indices, paths = np.flatnonzero(list(map(bool, all_paths))), list(filter(None, all_paths))
    groups = np.arange(len(dataset))
    groups[indices] = indices[group_duplicates(compute_signatures(paths), paths)]
    duplicate_count = len(groups) - len(np.unique(groups))
    if duplicate_count and not groups.any():
        log.warning(f"{dataset.source}: all images are near-duplicates of one another, so both parts show one scene.")
        return np.arange(len(dataset))
    if duplicate_count:
        log.info(f"{duplicate_count} images are near-duplicates of others. Each such group stays in one part.")
    return groups


def _get_output_paths(data: Path, output_directory: Path, fold: int, percent: float) -> list[Path]:
    """Return the paths of the labelled and the unlabelled file."""
    path, part = parse_data_argument(data)
    stem = (path.resolve().name if path.is_dir() else path.stem) + (f"-{get_base_name(part)}" if part else "")
    tag = f".{fold}@{np.format_float_positional(percent, trim='-')}"
    return [output_directory / fit_file_name(stem, tag + suffix) for suffix in (".json", "-unlabeled.json")]


def _check_options(percents: Sequence[float], folds: Sequence[int], protocol: str) -> None:
    if protocol not in get_args(Protocol):
        raise InputError(f"--protocol {protocol} is unknown. Use one of: {', '.join(get_args(Protocol))}.")
    for percent in percents:
        if not 0 < percent <= 100:
            raise InputError(f"--percent {percent:g}: use a number above 0 and up to 100.")
    for fold in folds:
        if not 0 <= fold < 2**32:
            raise InputError(f"--fold {fold}: use a number such as 1 to 5. It is the seed of the draw.")
