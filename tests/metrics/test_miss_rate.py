import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import cucssod
from cucssod.data.formats.coco import read_predictions
from cucssod.data.read import read_labeled
from cucssod.metrics.miss_rate import compute_miss_rate_curves
from tests.helpers import read_json, write_json


def write_coco_files(directory, boxes, detections, image_count=10):
    """Return the paths of a predictions file and a ground-truth file.

    `boxes` are (image id, bbox, extra keys), and `detections` are (image id, bbox) in descending score order.
    """
    ground_truth = {
        "images": [{"id": index, "file_name": f"{index}.jpg"} for index in range(image_count)],
        "categories": [{"id": 1, "name": "person"}, {"id": 2, "name": "dog"}],
        "annotations": [
            {"image_id": image, "category_id": 1, "bbox": bbox, **extra_keys} for image, bbox, extra_keys in boxes
        ],
    }
    predictions = [
        {"image_id": i, "category_id": 1, "bbox": bbox, "score": 1 / (n + 2)} for n, (i, bbox) in enumerate(detections)
    ]
    return write_json(directory / "predictions.json", predictions), write_json(
        directory / "ground_truth.json", ground_truth
    )


@pytest.mark.parametrize(("outcomes", "expected"), [("TFTFT", 0.475214), ("FTTT", 0.462937), ("", 1)])
def test_miss_rate_equals_hand_computed_value(outcomes, expected, tmp_path):
    person = [10, 10, 40, 100]
    detections = [(outcomes[:n].count("T") if outcome == "T" else 9, person) for n, outcome in enumerate(outcomes)]
    paths = write_coco_files(tmp_path, [(image, person, {}) for image in range(4)], detections)
    assert cucssod.evaluate(*paths, metric="miss-rate").miss_rate == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("seed", range(10))
def test_curve_equals_curve_from_pycocotools_matches(seed, tmp_path):
    rng = np.random.default_rng(seed)
    xywh = np.hstack([rng.uniform(0, 80, (60, 2)), rng.uniform(20, 70, (60, 2))])
    images, ignored, source_indices = rng.integers(9, size=60), rng.random(60) < 0.25, rng.integers(60, size=150)
    detection_xywh = np.abs(xywh[source_indices] + rng.normal(0, 7, (150, 4)))
    boxes = [
        (int(i), box.tolist(), {rng.choice(["ignore", "iscrowd"]): int(flag)})
        for i, box, flag in zip(images, xywh, ignored, strict=True)
    ]
    detections = list(zip(images[source_indices].tolist(), detection_xywh.tolist(), strict=True))
    predictions_path, ground_truth_path = write_coco_files(tmp_path, boxes, detections, image_count=12)
    actual = compute_miss_rate_curves(
        dataset := read_labeled(ground_truth_path), read_predictions(predictions_path, dataset)
    )["person"]

    coco = COCO()
    coco.dataset = read_json(ground_truth_path)
    for index, (box, flag) in enumerate(zip(coco.dataset["annotations"], ignored, strict=True)):
        box.update(id=index + 1, area=1, iscrowd=int(flag))
    coco.createIndex()
    reference = COCOeval(coco, coco.loadRes(read_json(predictions_path)), "bbox")
    reference.params.iouThrs, reference.params.areaRng = np.array([0.5]), [[0, np.inf]]
    reference.evaluate()
    outcomes = [
        (-score, match > 0)
        for image in filter(None, reference.evalImgs)
        for score, match, is_ignored in zip(image["dtScores"], image["dtMatches"][0], image["dtIgnore"][0], strict=True)
        if not is_ignored
    ]
    is_correct = np.array([is_match for _, is_match in sorted(outcomes)])
    assert 50 < len(is_correct) < 150
    np.testing.assert_allclose(actual.miss_rates, 1 - is_correct.cumsum() / (~ignored).sum())
    np.testing.assert_allclose(actual.fppi, (~is_correct).cumsum() / 12)


def test_subsets_filter_by_height_and_visibility(cli, tmp_path):
    boxes = [
        (0, [0, 0, 40, 100], {}),  # detected
        (1, [0, 0, 30, 60], {"vis_ratio": 0.65}),
        (2, [0, 0, 40, 100], {"vis_bbox": [0, 0, 40, 30]}),  # detected
        (3, [0, 0, 10, 25], {}),
        (4, [0, 0, 40, 100], {"vis_ratio": 0.1}),
        (5, [0, 0, 40, 100], {"category_id": 2}),
    ]
    # The highest-scoring detection is a false positive, but too small to count in any subset.
    paths = write_coco_files(tmp_path, boxes, [(9, [0, 0, 5, 15]), (2, boxes[2][1]), (0, boxes[0][1])])
    options = ["eval", *paths, "--metric", "miss-rate", "--classes", "person"]
    result = json.loads(cli(*options, "--json", "--out", tmp_path / "page").stdout)
    assert result["subsets"] == pytest.approx({"reasonable": 1 / 2, "small": 1, "heavy": 1 / 2, "all": 2 / 4})
    assert result["miss_rate"] == pytest.approx((3 / 5) ** (5 / 9))
    assert "Miss rate over false positives" in (tmp_path / "page" / "evaluation.html").read_text()
    assert "Log-average miss rate 0.500" in cli(*options, "--subset", "reasonable").stdout


@pytest.mark.parametrize("classes", [[], ["person"]])
def test_ignore_region_class_applies_to_other_classes(classes, tmp_path):
    boxes = [
        (0, [0, 0, 40, 100], {}),
        (0, [0, 200, 40, 100], {}),
        (1, [0, 0, 300, 300], {"category_id": 2, "ignore": 1}),
    ]
    paths = write_coco_files(tmp_path, boxes, [(1, [0, 0, 40, 100]), (1, [90, 0, 40, 100]), (0, boxes[0][1])])
    assert cucssod.evaluate(*paths, metric="miss-rate", classes=classes).miss_rate == pytest.approx(0.5)
