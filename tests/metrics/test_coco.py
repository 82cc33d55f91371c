import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import cucssod
from cucssod.metrics import coco
from tests.helpers import SHARED, create_random_coco, needs_shared, write_json


@needs_shared
def test_coco_api_sample_gives_expected_stats():
    directory = SHARED / "coco-eval"
    result = cucssod.evaluate(
        directory / "instances_val2014_fakebbox100_results.json", directory / "instances_val2014_100.json"
    )
    expected = (
        "0.504581 0.696973 0.572982 0.585626 0.519400 0.501398 0.386813 0.593680 0.595353 0.639811 0.566421 0.564291"
    )
    assert result.stats == pytest.approx([float(value) for value in expected.split()], abs=1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_scores_equal_pycocotools(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(coco, "CLASSES_PER_CHUNK", 1 + seed % 4)
    rng, ground_truth = np.random.default_rng(seed), create_random_coco(seed, category_ids=(90, 0, 7))
    ground_truth["categories"].append({"id": 95, "name": "unused"})
    predictions = [
        {
            "image_id": box["image_id"],
            "category_id": box["category_id"] if rng.random() < 0.8 else int(rng.choice([0, 7, 95])),
            "bbox": np.abs(box["bbox"] + rng.normal(0, 4, 4)).tolist(),
            "score": round(rng.random(), 1),  # many ties
        }
        for box in ground_truth["annotations"]
        for _ in range(rng.choice([0, 1, 2, 120], p=[0.2, 0.5, 0.29, 0.01]))
    ]
    result = cucssod.evaluate(
        write_json(tmp_path / "predictions.json", predictions), write_json(tmp_path / "ground_truth.json", ground_truth)
    )

    reference = COCO(write_json(tmp_path / "reference.json", ground_truth | {"info": {}}))
    expected = COCOeval(reference, reference.loadRes(predictions), "bbox")
    expected.evaluate()
    expected.accumulate()
    expected.summarize()
    assert result.stats == pytest.approx(expected.stats.tolist(), abs=1e-12)
    for column, category_id in enumerate((0, 7, 90)):
        precision, score = expected.eval["precision"][:, :, column, 0, 2], result.per_class[f"class {category_id}"]
        assert (score.ap, score.ap_50) == pytest.approx((precision.mean(), precision[0].mean()), abs=1e-12)
    assert result.per_class["unused"].ap is None


def test_no_detections_score_zero(tmp_path):
    result = cucssod.evaluate(
        write_json(tmp_path / "predictions.json", []), write_json(tmp_path / "ground_truth.json", create_random_coco(0))
    )
    assert (result.map, result.map_50, result.per_class["class 3"].ap) == (0, 0, 0)


@pytest.mark.parametrize(("object_count", "expected_limit"), [(100, 100), (150, 300)])
def test_exact_predictions_on_dense_image_score_one(object_count, expected_limit, tmp_path, caplog):
    ground_truth = create_random_coco(0, images=1)
    template = ground_truth["annotations"][0] | {"iscrowd": 0, "area": 64}
    ground_truth["annotations"] = [
        template | {"id": n, "bbox": [n % 20 * 10, n // 20 * 10, 8, 8]} for n in range(object_count)
    ]
    predictions = write_json(
        tmp_path / "predictions.json", [box | {"score": 0.9} for box in ground_truth["annotations"]]
    )
    result = cucssod.evaluate(predictions, write_json(tmp_path / "ground_truth.json", ground_truth))
    assert (result.map, result.stats[8], result.max_detections) == (pytest.approx(1), pytest.approx(1), expected_limit)
    assert ("counts 300 detections" in caplog.text) == (expected_limit == 300)
