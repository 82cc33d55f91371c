"""Active learning: selecting the images to label next, from their embeddings and a model's uncertainty."""

import numpy as np

from cucssod.data.dataset import Annotations, Dataset

MAX_BLOCK_SIZE = 4096  # items whose similarity matrix is held in memory
MIN_SAMPLE_SIZE, CANDIDATES_PER_SELECTION = 5000, 20
WEAK_BOXES_PER_IMAGE = 5
FULL_EVIDENCE_SCORE = 0.25  # the sum of an image's weak scores at which it has the weight of an average detected image
EXPLORATION_RATIO = 1 / 3  # the least total weight of the images without a detection, relative to that of the others


def compute_score_entropy(boxes: Annotations) -> np.ndarray:
    """Return [M] the binary entropy of each box's score, in bits."""
    score = boxes.score.clip(1e-6, 1 - 1e-6)
    return -(score * np.log2(score) + (1 - score) * np.log2(1 - score))


def compute_image_entropy(predictions: Dataset) -> np.ndarray:
    """Return [N] the sum of each image's box entropies. Boxes of rarely predicted classes have more weight."""
    boxes = predictions.boxes
    class_totals = np.bincount(boxes.label, boxes.score, minlength=len(predictions.classes)) + 1
    class_weights = np.sqrt(class_totals.max() / class_totals).clip(max=4)
    return np.bincount(
        boxes.image, compute_score_entropy(boxes) * class_weights[boxes.label], minlength=len(predictions)
    )


def rank_within_groups(groups: np.ndarray, priority: np.ndarray) -> np.ndarray:
    """Return [N] each item's rank in its group by ascending `priority`. Sorting by it interleaves the groups."""
    order, ranks = np.lexsort((priority, groups)), np.empty(len(groups), np.int64)
    ranks[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return ranks


def find_unlabeled_images(dataset: Dataset) -> np.ndarray:
    """Return [N] whether each image is unlabelled: it has no label file, or it has no box and most have none."""
    is_empty = dataset.image_counts == 0
    if 2 * is_empty.sum() > len(dataset):
        return is_empty
    return np.array([not file for file in dataset.label_files]) if dataset.label_files else np.zeros_like(is_empty)


def sample_candidates(indices: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return a sorted random subset of `indices` that suffices to select `count` images, which bounds the inference."""
    sample_size = max(MIN_SAMPLE_SIZE, CANDIDATES_PER_SELECTION * count)
    return np.sort(np.random.default_rng(seed).permutation(indices)[:sample_size])


def select_images(predictions: Dataset, weak_boxes: Annotations, count: int) -> np.ndarray:
    """Return up to `count` indices of images that cover the model's uncertainty, including where it detects nothing.

    `weak_boxes` are the best candidates below the score threshold in a sample of the images without a detection.
    Labelling costs time per box, so an image's weight follows the mean entropy of its boxes and not their sum.
    """
    box_counts, image_count = predictions.image_counts, len(predictions)
    is_detected, is_explored = box_counts > 0, np.bincount(weak_boxes.image, minlength=image_count) > 0
    weights = (compute_image_entropy(predictions) / box_counts.clip(min=1)) ** 2
    weights /= weights[is_detected].mean() if is_detected.any() else 1
    # An image without a detection is empty or shows what the model has not learned. Weak boxes suggest the latter.
    evidence = np.bincount(weak_boxes.image, weak_boxes.score, image_count)[is_explored] / FULL_EVIDENCE_SCORE
    detected_count = int(is_detected.sum())
    undetected_count = max(1, image_count - detected_count)
    min_weight = EXPLORATION_RATIO * max(1, detected_count) / undetected_count
    weights[is_explored] = (evidence + min_weight).clip(max=1) * undetected_count / max(1, len(evidence))

    embeddings = np.zeros((image_count, max(predictions.boxes.embedding.shape[1], weak_boxes.embedding.shape[1])))
    for boxes in filter(len, (predictions.boxes, weak_boxes)):
        entropies = compute_score_entropy(boxes)
        box_weights = entropies / np.bincount(boxes.image, entropies)[boxes.image]
        for column, values in zip(embeddings.T, boxes.embedding.T, strict=True):
            column += np.bincount(boxes.image, values * box_weights, image_count)
    candidates = np.flatnonzero(has_embedding := is_detected | is_explored)
    if len(candidates):
        # An unweighted mean would lie among the empty images of a mostly empty pool, and make them all look distinct.
        embeddings = normalize_embeddings(embeddings[candidates], weights[candidates])
        candidates = candidates[maximize_coverage(embeddings, weights[candidates], count)]
    return np.concatenate([candidates, np.random.default_rng(0).permutation(np.flatnonzero(~has_embedding))])[:count]


def select_mask_images(class_uncertainties: np.ndarray, is_uniform: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return up to `count` indices of uncertain and diverse images, followed by random ones with a uniform mask.

    class_uncertainties [N, C] sum to each image's uncertainty. is_uniform [N] marks the masks with only one class:
    the model is confident there even if it has missed an object.
    """
    count, embeddings = min(count, len(is_uniform)), class_uncertainties - class_uncertainties.mean(axis=0)
    ranking = select_diverse_samples(class_uncertainties.sum(axis=1), embeddings, count)
    exploration_count = round(count * min(is_uniform.mean(), EXPLORATION_RATIO / (1 + EXPLORATION_RATIO)))
    uncertain = ranking[: count - exploration_count]
    unexplored = np.random.default_rng(seed).permutation(np.setdiff1d(np.flatnonzero(is_uniform), uncertain))
    indices = dict.fromkeys(np.concatenate([uncertain, unexplored[:exploration_count], ranking]).tolist())
    return np.array(list(indices)[:count], np.int64)


def select_diverse_samples(uncertainties: np.ndarray, embeddings: np.ndarray, count: int) -> np.ndarray:
    """Return [count] indices, each maximizing uncertainty times cosine distance to the earlier ones.

    uncertainties [N], embeddings [N, D].
    """
    embeddings = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True).clip(min=1e-9)
    # Ties are broken in an order that is independent of the file names.
    tie_break = 1e-9 * np.random.default_rng(0).random(len(uncertainties))
    distances, selected = np.ones(len(uncertainties)), []
    for _ in range(min(count, len(uncertainties))):
        selected.append(best_index := int(np.argmax(uncertainties * distances + tie_break)))
        distances = np.minimum(distances, (1 - embeddings @ embeddings[best_index]).clip(min=0))
        tie_break[best_index] = -np.inf
    return np.array(selected, np.int64)


def normalize_embeddings(embeddings: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return `embeddings` [N, D] centered on their mean under `weights` [N], with unit length."""
    centered = (embeddings - np.average(embeddings, axis=0, weights=weights)).astype(np.float32)
    return centered / np.linalg.norm(centered, axis=1, keepdims=True).clip(min=1e-6)


def select_typical_images(embeddings: np.ndarray, count: int, labeled: np.ndarray | None = None) -> np.ndarray:
    """Return up to `count` indices of `embeddings` [N, D] that cover what the `labeled` embeddings [L, D] do not."""
    normalized = normalize_embeddings(embeddings if labeled is None else np.concatenate([embeddings, labeled]))
    candidates, labeled = normalized[: len(embeddings)], normalized[len(embeddings) :]
    return maximize_coverage(candidates, np.ones(len(candidates)), count, labeled)


def maximize_coverage(
    embeddings: np.ndarray, weights: np.ndarray, count: int, labeled: np.ndarray | None = None
) -> np.ndarray:
    """Return up to `count` indices by greedy facility location, in descending order of their gain.

    embeddings [N, D] and labeled [L, D] have unit length, weights [N]. The objective is the weighted sum of each
    item's largest positive cosine similarity to a selected or labeled item. Similarity between blocks is ignored,
    which makes the time linear in N.
    """
    labeled = embeddings[:0] if labeled is None else labeled
    indices, gains = [], []
    for block in _partition_embeddings(embeddings, np.arange(len(embeddings))):
        block_indices, block_gains = _maximize_block_coverage(embeddings[block], weights[block], count, labeled)
        indices += block[block_indices].tolist()
        gains += block_gains
    return np.array(indices, np.int64)[np.argsort(np.negative(gains), kind="stable")[:count]]


def _partition_embeddings(embeddings: np.ndarray, indices: np.ndarray) -> list[np.ndarray]:
    """Split `indices` at the median of their principal component, until each block has at most MAX_BLOCK_SIZE."""
    if len(indices) <= MAX_BLOCK_SIZE:
        return [indices]
    sample = embeddings[indices[:: len(indices) // MAX_BLOCK_SIZE]]
    principal_axis = np.linalg.eigh(np.atleast_2d(np.cov(sample.T))).eigenvectors[:, -1].astype(np.float32)
    halves = np.array_split(indices[np.argsort(embeddings[indices] @ principal_axis)], 2)
    return [block for half in halves for block in _partition_embeddings(embeddings, half)]


def _maximize_block_coverage(
    embeddings: np.ndarray, weights: np.ndarray, count: int, labeled: np.ndarray
) -> tuple[list[int], list[float]]:
    """Return the greedy selection of one block, and the gain of each selected item."""
    similarities, weights = embeddings @ embeddings.T, weights.astype(np.float32)
    coverage = np.zeros(len(embeddings), np.float32)
    for start in range(0, len(labeled), MAX_BLOCK_SIZE):
        coverage = np.maximum(coverage, (labeled[start : start + MAX_BLOCK_SIZE] @ embeddings.T).max(axis=0))
    gains = (weights @ (similarities - coverage[:, None]).clip(min=0)).astype(np.float64)
    gains += 0.01 * weights  # orders the items that add no coverage
    indices, selected_gains = [], []
    for _ in range(min(count, len(embeddings))):
        indices.append(best_index := int(gains.argmax()))
        selected_gains.append(float(gains[best_index]))
        # Only the items whose coverage rises change the gains, and they become fewer with each selection.
        changed = np.flatnonzero(similarities[best_index] > coverage)
        old, new = coverage[changed, None], similarities[best_index, changed, None]
        gains -= weights[changed] @ (similarities[changed].clip(old, new) - old)
        coverage[changed], gains[best_index] = new[:, 0], -np.inf
    return indices, selected_gains
