import numpy as np
import pytest

from cucssod.data import active_learning
from cucssod.data.active_learning import maximize_coverage, normalize_embeddings, select_images, select_mask_images
from cucssod.data.dataset import Annotations, Category, Dataset


def create_boxes(image_indices, scores, clusters):
    labels, xywh = np.zeros(len(scores)), np.ones((len(scores), 4))
    embeddings = np.eye(8)[clusters] + np.random.default_rng(0).normal(0, 0.1, (len(scores), 8))
    return Annotations.from_columns(image_indices, labels, xywh, score=scores, embedding=embeddings)


def create_predictions(image_count, boxes):
    names = list(map(str, range(image_count)))
    return Dataset(None, [Category(1, "a")], names, names, np.ones((image_count, 2)), boxes, [])


@pytest.mark.parametrize("labeled_count", [0, 5])
def test_maximize_coverage_equals_plain_greedy_search(labeled_count):
    rng = np.random.default_rng(labeled_count)
    embeddings, weights = normalize_embeddings(rng.normal(size=(60 + labeled_count, 6))), rng.random(60)
    similarities, expected = (embeddings @ embeddings[:60].T).clip(min=0), list(range(60, 60 + labeled_count))
    for _ in range(15):
        objectives = {i: weights @ similarities[[*expected, i]].max(axis=0) + 0.01 * weights[i] for i in range(60)}
        expected.append(max(objectives.keys() - expected, key=objectives.get))
    assert maximize_coverage(embeddings[:60], weights, 15, embeddings[60:]).tolist() == expected[labeled_count:]


def test_blocks_cover_every_cluster_and_return_each_index_once(monkeypatch):
    monkeypatch.setattr(active_learning, "MAX_BLOCK_SIZE", 100)
    clusters = np.random.default_rng(0).permutation(400) % 8
    embeddings = normalize_embeddings(create_boxes(range(400), np.ones(400), clusters).embedding)
    selected = maximize_coverage(embeddings, np.ones(400), 999)
    assert set(clusters[selected[:12]]) == set(range(8)) and sorted(selected) == list(range(400))


def test_selection_takes_one_uncertain_image_per_cluster_first():
    clusters, scores = [0, 0, 0, 1, 1, 2, 3], [0.5, 0.5, 0.5, 0.6, 0.6, 0.7, 0.9999]
    predictions = create_predictions(9, create_boxes(range(7), scores, clusters))  # the last two have no box
    selected = select_images(predictions, Annotations.from_columns(), 20)
    assert [clusters[index] for index in selected[:3]] == [0, 1, 2]
    assert sorted(selected) == list(range(9))


@pytest.mark.parametrize("weak_score", [0.001, 0.2])
def test_selection_explores_classes_without_a_detection(weak_score):
    clusters = np.arange(120) // 20  # the model detects nothing of the last two
    predictions = create_predictions(120, create_boxes(range(80), np.full(80, 0.6), clusters[:80]))
    selected = select_images(predictions, create_boxes(range(80, 120), np.full(40, weak_score), clusters[80:]), 6)
    assert sorted(clusters[selected]) == list(range(6))


def test_selection_is_not_dominated_by_empty_images():
    predictions = create_predictions(1000, create_boxes(range(100), np.full(100, 0.6), np.arange(100) % 4))
    selected = select_images(predictions, create_boxes(range(100, 1000), np.full(900, 0.001), np.full(900, 7)), 20)
    assert 1 <= np.count_nonzero(selected >= 100) <= 10


def test_mask_selection_explores_uniform_masks():
    is_uniform = np.arange(100) >= 50
    uncertainties = np.random.default_rng(0).random((100, 3)) * ~is_uniform[:, None]
    assert is_uniform[select_mask_images(uncertainties, is_uniform, 8, seed=0)].tolist() == [False] * 6 + [True] * 2
    assert sorted(select_mask_images(uncertainties, is_uniform, 999, seed=0)) == list(range(100))
