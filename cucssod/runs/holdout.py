"""Separation of a run's labelled, unlabelled and validation images, so that no validation image is trained on."""

import hashlib
import logging
import os
from dataclasses import dataclass, field, replace

import numpy as np

from cucssod.data.dataset import Dataset
from cucssod.data.duplicates import (
    Signatures,
    compute_signatures,
    find_duplicate_images,
    group_duplicates,
    match_signatures,
)
from cucssod.data.names import get_base_name
from cucssod.data.validation import find_identical_files
from cucssod.engine.settings import ValidationSettings
from cucssod.errors import InputError

log = logging.getLogger(__name__)
MIN_IMAGES_TO_HOLD_OUT, MIN_BOXES_TO_HOLD_OUT = 200, 10
MAX_HOLDOUT_FACTOR = 2  # a group of near-duplicates may enlarge the holdout to this multiple of its planned size


@dataclass(frozen=True)
class RunDatasets:
    labeled: Dataset
    is_ground_truth: np.ndarray  # [N] false for the images of `labeled` that a model labelled
    unlabeled: Dataset | None
    val: Dataset | None
    signatures: Signatures = field(default_factory=Signatures.from_digests)  # of the ground-truth training images

    def select_labeled(self, keep: np.ndarray) -> RunDatasets:
        return replace(self, labeled=self.labeled.select_subset(keep), is_ground_truth=self.is_ground_truth[keep])

    @property
    def ground_truth(self) -> Dataset:
        return self.labeled if self.is_ground_truth.all() else self.labeled.select_subset(self.is_ground_truth)


def separate_datasets(data: RunDatasets, settings: ValidationSettings, seed: int, inherited: Signatures) -> RunDatasets:
    """Return `data` with no image on two sides. Without `data.val`, some of the labelled images are held out.

    `inherited` are the training images of the --init model, which cannot validate either.
    """
    data = _drop_superseded_images(data)
    signatures = compute_signatures(data.labeled.paths, with_thumbnails=settings.near_duplicates)
    if data.val:
        val_signatures = compute_signatures(data.val.paths, with_thumbnails=settings.near_duplicates)
        is_training, val = _resolve_overlap(data.labeled, signatures, data.val, val_signatures, inherited)
    else:
        is_eligible = data.is_ground_truth & ~match_signatures(signatures, inherited)
        groups = np.arange(len(signatures))
        if settings.hold_out and np.count_nonzero(data.is_ground_truth) >= MIN_IMAGES_TO_HOLD_OUT:
            groups = group_duplicates(signatures, data.labeled.paths)
        is_training = ~_select_holdout(data, groups, is_eligible, settings.hold_out, seed)
        is_val = ~is_training & data.is_ground_truth
        val, val_signatures = data.labeled.select_subset(is_val), signatures[is_val]
    data = replace(data, val=val or None, signatures=signatures[is_training & data.is_ground_truth])
    if data.unlabeled and val:
        data = replace(data, unlabeled=_drop_validation_images(data.unlabeled, val_signatures))
    return data.select_labeled(is_training)


def separate_version_1_datasets(data: RunDatasets, holdout_fraction: float, seed: int) -> RunDatasets:
    """Return the images that a run of format version 1 selected, which compared only paths and bytes."""
    unlabeled, val, indices = data.unlabeled, data.val, np.arange(len(data.labeled))
    if unlabeled:
        labeled_paths = set(map(os.path.abspath, data.ground_truth.paths))
        is_new = np.array([os.path.abspath(path) not in labeled_paths for path in unlabeled.paths])
        unlabeled = unlabeled.select_subset(is_new) if is_new.any() else unlabeled
    if not val and (is_held_out := _select_holdout(data, indices, data.is_ground_truth, holdout_fraction, seed)).any():
        val = data.labeled.select_subset(is_held_out)
        data = data.select_labeled(~find_identical_files(data.labeled.paths, val.paths))
    unlabeled = (
        unlabeled.select_subset(~find_identical_files(unlabeled.paths, val.paths)) if unlabeled and val else unlabeled
    )
    return replace(data, unlabeled=unlabeled, val=val, signatures=compute_signatures(data.ground_truth.paths))


def _drop_superseded_images(data: RunDatasets) -> RunDatasets:
    """Remove each image that has ground truth from the pseudo-labelled and the unlabelled data."""
    ground_truth_paths = data.ground_truth.paths
    if not data.is_ground_truth.all():
        is_superseded = ~data.is_ground_truth & find_identical_files(data.labeled.paths, ground_truth_paths)
        if is_superseded.any():
            log.info(f"{is_superseded.sum()} images have both ground truth and pseudo-labels; the latter are not used.")
            data = data.select_labeled(~is_superseded)
    if unlabeled := data.unlabeled:
        is_labeled = find_identical_files(unlabeled.paths, ground_truth_paths)
        if is_labeled.all():
            log.warning(f"{unlabeled.source}: every unlabelled image is also labelled, so they have little to add.")
        elif is_labeled.any():
            log.info(f"{is_labeled.sum()} labelled images are left out of the unlabelled pool.")
            data = replace(data, unlabeled=unlabeled.select_subset(~is_labeled))
    return data


def _select_holdout(
    data: RunDatasets, groups: np.ndarray, is_eligible: np.ndarray, fraction: float, seed: int
) -> np.ndarray:
    """Return [N] whether each labelled image is held out. `groups` [N] stay whole, and no class is lost."""
    labeled, ground_truth_count = data.labeled, np.count_nonzero(data.is_ground_truth)
    is_held_out = np.zeros(len(labeled), bool)
    if not fraction or ground_truth_count < MIN_IMAGES_TO_HOLD_OUT:
        return is_held_out
    sizes = np.bincount(groups[data.is_ground_truth], minlength=len(labeled))
    candidates = np.setdiff1d(groups[is_eligible], groups[data.is_ground_truth & ~is_eligible])

    def hash_name(index: int) -> bytes:
        """Return the sort key of an image. It depends on the file name, so a run with more labels keeps the holdout."""
        return hashlib.sha256(f"{seed} {get_base_name(labeled.paths[index])}".encode(errors="replace")).digest()

    target_count, count, selected = max(1, round(fraction * ground_truth_count)), 0, []
    for group in sorted(candidates.tolist(), key=hash_name):
        if count < target_count and count + sizes[group] <= MAX_HOLDOUT_FACTOR * target_count:
            selected.append(group)
            count += sizes[group]
    boxes = labeled.boxes[~labeled.boxes.crowd]
    box_groups = groups[boxes.image]
    is_class_trained = np.isin(boxes.label, boxes.label[~np.isin(box_groups, selected)])
    is_held_out = np.isin(groups, np.setdiff1d(selected, box_groups[~is_class_trained]))
    is_val = is_held_out & data.is_ground_truth
    if is_val[boxes.image].sum() >= MIN_BOXES_TO_HOLD_OUT:
        log.info(f"{is_val.sum()} labelled images are held out for validation; --val none trains on all.")
        return is_held_out
    log.warning(
        "No validation images are held out, so the final model is kept: too few labelled boxes are in images that "
        "are neither near-duplicates of many others nor known to the model of --init. Give other scenes with --val."
    )
    return np.zeros_like(is_held_out)


def _resolve_overlap(
    labeled: Dataset, signatures: Signatures, val: Dataset, val_signatures: Signatures, inherited: Signatures
) -> tuple[np.ndarray, Dataset]:
    """Return [N] whether each labelled image is trained on, and the validation images to score.

    Images that both sides have leave the side that loses the smaller fraction.
    """
    is_in_val, is_trained = match_signatures(signatures, val_signatures), match_signatures(val_signatures, signatures)
    is_training = np.ones(len(labeled), bool)
    keeps_classes = np.isin(labeled.boxes.label, labeled.boxes.label[~is_in_val[labeled.boxes.image]]).all()
    if 0 < is_in_val.mean() < is_trained.mean() and keeps_classes:
        log.warning(
            f"{is_in_val.sum()} labelled images are validation images or near-duplicates, and are not trained on."
        )
        is_training = ~is_in_val
        is_trained = match_signatures(val_signatures, signatures[is_training])
    is_trained |= match_signatures(val_signatures, inherited)
    if is_trained.any() and not is_trained[val.boxes.image].all():
        log.warning(f"{is_trained.sum()} validation images are training images or near-duplicates, and are not scored.")
        return is_training, val.select_subset(~is_trained)
    if is_trained.any():
        log.warning(
            f"{is_trained.sum()} validation images are also labelled training images, so the score is overestimated."
        )
    return is_training, val


def _drop_validation_images(unlabeled: Dataset, val_signatures: Signatures) -> Dataset:
    is_duplicate = find_duplicate_images(unlabeled.paths, val_signatures)
    if is_duplicate.all():
        raise InputError(
            f"{unlabeled.source}: every unlabelled image is a validation image or a near-duplicate of one. "
            "Give other images or, if their objects differ, add --set validation.near_duplicates=false."
        )
    if is_duplicate.any():
        log.info(
            f"{is_duplicate.sum()} validation images, or copies and near-duplicates of them, are left out of the "
            "unlabelled pool."
        )
    return unlabeled.select_subset(~is_duplicate)
