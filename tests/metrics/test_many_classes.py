import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from cucssod.data.dataset import Annotations, Category, Dataset
from cucssod.errors import InputError
from cucssod.metrics.bootstrap import compute_weighted_maps
from cucssod.metrics.coco import score_boxes
from cucssod.metrics.miss_rate import broadcast_ignore_regions
from cucssod.report.charts import Chart, drop_redundant_points
from cucssod.report.evaluation import describe_evaluation

CLASS_COUNT = 12_000


def build_dataset(labels, **columns):
    """Return a dataset of CLASS_COUNT classes with one image and one box for each of `labels`."""
    indices = list(range(len(labels)))
    boxes = Annotations.from_columns(indices, labels, [(5, 5, 40, 40)] * len(labels), **columns)
    classes = [Category(label, f"species {label}") for label in range(CLASS_COUNT)]
    return Dataset(
        Path("ground_truth.json"), classes, indices, list(map(str, indices)), np.full((len(labels), 2), 64), boxes, []
    )


def test_score_and_report_memory_scales_with_box_count(monkeypatch):
    monkeypatch.setattr("cucssod.report.evaluation.render_thumbnails", lambda dataset, specs: [])
    labels = np.arange(0, CLASS_COUNT, 40)
    ground_truth = build_dataset(labels)
    # Every third detection has the class after the true one.
    predictions = build_dataset(labels + (np.arange(len(labels)) % 3 == 0), score=np.full(len(labels), 0.9)).boxes
    tracemalloc.start()
    try:
        scores = score_boxes(ground_truth, predictions)
        report = describe_evaluation(ground_truth, predictions, scores)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 100e6  # a confusion matrix of all classes takes 1.15 GB
    assert [
        scores.map,
        *compute_weighted_maps(ground_truth, predictions, np.ones((1, len(ground_truth)))),
    ] == pytest.approx([2 / 3] * 2)
    assert len(report.classes) == len(labels) and len(report.confusion) == 26
    assert [(name, row[:3]) for name, row in report.confusion[:2]] == [("species 0", [0, 1, 0]), ("species 1", [0] * 3)]


def test_dropping_redundant_points_keeps_the_ends_of_horizontal_segments():
    chart = Chart({"precision": list(enumerate([9, 9, 9, 9, 7, 4, 4, 0, 0, 0]))}, {}, {})
    expected = [(0, 9), (3, 9), (4, 7), (5, 4), (6, 4), (7, 0), (9, 0)]
    assert drop_redundant_points(chart).lines == {"precision": expected}


def test_too_many_ignore_regions_per_class_are_an_input_error():
    labels = np.concatenate([np.zeros(1000, int), np.arange(1, 3000)])
    with pytest.raises(InputError, match=r"1,000 ignore regions.*2,999 classes.*limited to 2,000,000"):
        broadcast_ignore_regions(build_dataset(labels, ignored=labels == 0))
