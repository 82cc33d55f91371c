"""The check that labels which serve as ground truth were not predicted by a model."""

from cucssod.data.dataset import Dataset
from cucssod.errors import InputError


def require_ground_truth(dataset: Dataset, option: str) -> Dataset:
    """Return `dataset`, or refuse it if a model wrote its labels. `option` is the argument that named it."""
    if dataset.pseudo_labeled:
        raise InputError(
            f"{option} {dataset.source} holds a model's predictions (pseudo-labels), and agreement with a model is no "
            "measure of accuracy. Give labels that a person made. If a person has corrected these, remove their scores "
            'and marks, as "A model\'s labels" in docs/data.md describes.'
        )
    return dataset
