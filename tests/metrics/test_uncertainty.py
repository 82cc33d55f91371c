from dataclasses import replace

import numpy as np
import pytest

from cucssod.data.dataset import Annotations
from cucssod.data.read import read_labeled
from cucssod.metrics.bootstrap import bootstrap_map_difference, compute_weighted_maps
from cucssod.metrics.coco import score_boxes
from cucssod.metrics.label_quality import BACKGROUND, CORRECT, MatchResult, match_image_predictions
from cucssod.metrics.uncertainty import (
    calibrate_score_threshold,
    compute_auroc,
    compute_best_f1,
    compute_reliability_bins,
    find_label_errors,
)
from tests.helpers import create_random_coco, write_json


def build_noisy_detections(ground_truth, seed, noise=5):
    rng, boxes = np.random.default_rng(seed), Annotations.concatenate([ground_truth.boxes] * 2)
    xywh = np.abs(boxes.xywh + rng.normal(0, noise, boxes.xywh.shape))
    return Annotations.from_columns(boxes.image, boxes.label, xywh, score=rng.random(len(boxes)))


@pytest.mark.parametrize("seed", range(4))
def test_weighted_map_equals_map_of_repeated_images(seed, tmp_path, monkeypatch):
    monkeypatch.setattr("cucssod.metrics.coco.CLASSES_PER_CHUNK", 1 + seed)
    ground_truth = read_labeled(write_json(tmp_path / "ground_truth.json", create_random_coco(seed, images=12)))
    predictions = replace(ground_truth, boxes=build_noisy_detections(ground_truth, seed))
    resamples = np.random.default_rng(seed).integers(12, size=(5, 12))
    resamples[0] = ground_truth.boxes.image[0]  # a resample of one image, which lacks a class

    def repeat_images(dataset, indices):
        parts = [dataset.get_image_boxes(index) for index in indices]
        return Annotations.concatenate([replace(part, image=np.full(len(part), n)) for n, part in enumerate(parts)])

    expected = [
        score_boxes(
            replace(ground_truth, boxes=repeat_images(ground_truth, indices)), repeat_images(predictions, indices)
        ).map
        for indices in resamples
    ]
    weights = np.array([np.bincount(indices, minlength=12) for indices in resamples], np.float32)
    assert compute_weighted_maps(ground_truth, predictions.boxes, weights) == pytest.approx(expected, abs=1e-6)


def test_bootstrap_interval_excludes_zero_only_for_real_difference(tmp_path):
    ground_truth = read_labeled(write_json(tmp_path / "ground_truth.json", create_random_coco(0, images=60)))
    worse = bootstrap_map_difference(
        ground_truth, build_noisy_detections(ground_truth, 0, noise=10), build_noisy_detections(ground_truth, 1)
    )
    assert worse.low < worse.difference < worse.high < 0
    null_results = [
        bootstrap_map_difference(
            ground_truth, build_noisy_detections(ground_truth, seed), build_noisy_detections(ground_truth, seed + 50)
        )
        for seed in range(20)
    ]
    assert sum(result.low < 0 < result.high for result in null_results) >= 17


def test_auroc_equals_fraction_of_correctly_ordered_pairs():
    rng = np.random.default_rng(0)
    is_wrong = rng.random(200) < 0.3
    uncertainty = rng.integers(8, size=200) + 2 * is_wrong
    pairs = np.sign(uncertainty[is_wrong][:, None] - uncertainty[~is_wrong]) / 2 + 0.5
    assert compute_auroc(uncertainty, is_wrong) == pytest.approx(pairs.mean())
    assert compute_auroc(uncertainty, np.zeros(200, bool)) is None


def build_calibrated_matches(rng, count):
    scores = rng.random(count).astype(np.float32) ** 0.3
    predictions = Annotations.from_columns([0] * count, [0] * count, np.ones((count, 4)), score=scores)
    return MatchResult(
        Annotations.from_columns(),
        predictions,
        np.where(rng.random(count) < scores, CORRECT, BACKGROUND),
        scores,
        scores,
    )


def test_calibrated_threshold_usually_reaches_precision_on_held_out_boxes():
    rng = np.random.default_rng(0)
    held_out = build_calibrated_matches(rng, 50_000)
    thresholds = [calibrate_score_threshold(build_calibrated_matches(rng, 600), 0.9) for _ in range(100)]
    precisions = np.array(
        [held_out.where(held_out.predictions.score > threshold).count_outcomes().precision for threshold in thresholds]
    )
    assert np.mean(precisions >= 0.9) > 0.65 and np.median(precisions) < 0.93
    assert calibrate_score_threshold(build_calibrated_matches(rng, 5), 0.99) is None
    errors = [
        abs(score_bin.score - score_bin.precision)
        for score_bin in compute_reliability_bins(held_out)
        if score_bin.boxes > 500
    ]
    assert len(errors) > 3 and max(errors) < 0.05


def test_find_label_errors_reports_each_cause():
    def build_boxes(*entries, **columns):
        """Return 10 x 10 boxes in one image, one for each (label, x) in `entries`."""
        return Annotations.from_columns(
            [0] * len(entries), [label for label, _ in entries], [(x, 0, 10, 10) for _, x in entries], **columns
        )

    ground_truth = build_boxes((0, 0), (1, 20), (0, 44), (0, 80))
    predictions = build_boxes((0, 0), (0, 20), (0, 40), (0, 60), score=[0.99, 0.95, 0.9, 0.8])
    errors = find_label_errors(match_image_predictions(ground_truth, predictions))
    actual = [(error.cause, error.prediction_index, error.target_index) for error in errors]
    assert actual == [("wrong class", 1, 1), ("missing label", 3, -1), ("misplaced box", 2, 2), ("no object", -1, 3)]


def test_best_f1_equals_the_maximum_over_thresholds():
    rng = np.random.default_rng(0)
    scores = rng.integers(1, 10, 50) / 10  # with ties
    is_correct = rng.random(50) < scores
    predictions = Annotations.from_columns(np.zeros(50), np.zeros(50), np.ones((50, 4)), score=scores)
    matches = MatchResult(predictions[:40], predictions, np.where(is_correct, CORRECT, BACKGROUND), None, None)
    expected = max(2 * is_correct[scores >= score].sum() / ((scores >= score).sum() + 40) for score in scores)
    assert compute_best_f1(matches) == pytest.approx(expected)
