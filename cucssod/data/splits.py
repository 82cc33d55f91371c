"""Selecting the labeled subset of a dataset. Each protocol returns a mask [N] over the images, in file order."""

from typing import Literal

import numpy as np

from cucssod.data.dataset import Dataset

Protocol = Literal["cover", "stac", "soft-teacher"]


def select_labeled_subset(
    dataset: Dataset, percent: float, fold: int, protocol: Protocol, groups: np.ndarray | None = None
) -> np.ndarray:
    """Return [N] whether each image is in the labeled subset.

    `groups` [N] has the near-duplicate group of each image. The protocol cover never divides a group.
    """
    image_count = len(dataset)
    # The published folds need NumPy's legacy generator, whose stream is also promised never to change.
    rng = np.random.RandomState(fold)
    published_count = int(percent / 100.0 * image_count)
    if protocol == "stac":
        selected = rng.randint(0, image_count, published_count)  # with replacement, so "10%" is about 9.5%
    elif protocol == "soft-teacher":
        selected = rng.permutation(image_count)[:published_count]
    else:
        groups = np.arange(image_count) if groups is None else groups
        selected = _take_groups(
            _build_covering_order(dataset, rng), groups, max(1, int(percent * image_count / 100 + 0.5))
        )
    mask = np.zeros(image_count, bool)
    mask[selected] = True
    return mask


def _take_groups(order: np.ndarray, groups: np.ndarray, image_count: int) -> np.ndarray:
    """Return the images of the first groups in `order` that fit into `image_count`, or else of the smallest group."""
    sizes, selected = np.bincount(groups).tolist(), []
    ordered_groups = list(dict.fromkeys(groups[order].tolist()))
    for group in ordered_groups:
        if sizes[group] <= image_count:
            selected.append(group)
            image_count -= sizes[group]
    return np.flatnonzero(np.isin(groups, selected or [min(ordered_groups, key=sizes.__getitem__)]))


def _build_covering_order(dataset: Dataset, rng: np.random.RandomState) -> np.ndarray:
    """Return a permutation whose first images cover every class. The subsets are its prefixes, so they nest."""
    shuffled = rng.permutation(len(dataset))
    rank = np.argsort(shuffled)
    boxes = dataset.boxes[~dataset.boxes.crowd]
    class_count = len(dataset.classes)
    ranks, labels = np.divmod(np.unique(rank[boxes.image] * class_count + boxes.label), class_count)
    cover_ranks = []
    while len(ranks):
        # Greedy cover: the image with the most classes not yet covered; the shuffle breaks ties.
        cover_ranks.append(best_rank := np.bincount(ranks).argmax())
        is_uncovered = ~np.isin(labels, labels[ranks == best_rank])
        ranks, labels = ranks[is_uncovered], labels[is_uncovered]
    return np.concatenate([shuffled[cover_ranks], np.delete(shuffled, cover_ranks)])
