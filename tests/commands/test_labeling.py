"""`pseudolabel`, `uncertainty`, and `eval` of what they write."""

import csv
import shutil

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import cucssod
from cucssod.inference.model_file import load_detector
from tests.helpers import CPU, TINY, read_json, write_json


@pytest.fixture(scope="module")
def labels(trained, shapes, tmp_path_factory):
    out = tmp_path_factory.mktemp("labels") / "all.json"
    return cucssod.pseudolabel(trained.run, shapes.pool, out=out, keep_all=True, **CPU).out


def read_csv_rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_pseudo_labels_pass_the_runs_filters_and_carry_the_users_ids(labels, trained, shapes, tmp_path):
    every = COCO(labels).dataset["annotations"]
    assert {box["accepted"] for box in every} == {True, False}
    rule = load_detector(trained.run / "model.safetensors")[1].rule
    least = dict(zip((0, 5, 17, 90), rule.min_scores, strict=True))
    assert all(b["accepted"] == (b["score"] > least[b["category_id"]] and b["uncertainty"] < 0.05) for b in every)
    assert all(
        box["score"] > rule.candidate_score and box["uncertainty"] > 0 and box["box_uncertainty"] > 0 for box in every
    )
    assert {box["category_id"] for box in every} == {0, 5, 17, 90}

    result = cucssod.pseudolabel(trained.run, shapes.pool, out=tmp_path / "accepted.json", **CPU)
    accepted = [box["bbox"] for box in read_json(result.out)["annotations"]]
    assert accepted == [box["bbox"] for box in every if box["accepted"]]
    assert result.accepted == len(accepted) == sum(result.classes.values())


def test_boxes_are_in_the_original_pixels(trained, shapes, labels, tmp_path):
    (tmp_path / "large").mkdir()
    for path in shapes.pool.iterdir():
        Image.open(path).resize((480, 480), Image.Resampling.LANCZOS).save(tmp_path / "large" / path.name, quality=98)
    truth = read_json(shapes.root / "pool.json")
    for box in truth["annotations"]:
        box["bbox"] = [5 * value for value in box["bbox"]]
    truth["images"] = [image | {"width": 480, "height": 480} for image in truth["images"]]
    large = cucssod.pseudolabel(trained.run, tmp_path / "large", out=tmp_path / "found.json", keep_all=True, **CPU)
    small_score = cucssod.evaluate(labels, shapes.root / "pool.json").map_50
    large_score = cucssod.evaluate(large.out, write_json(tmp_path / "large.json", truth)).map_50
    assert small_score > 0.3 and large_score == pytest.approx(small_score, abs=0.15)


def test_boxs_uncertainty_depends_on_the_seed_and_not_on_the_other_images(trained, shapes, labels, tmp_path):
    (tmp_path / "few").mkdir()
    for path in sorted(shapes.pool.iterdir())[-5:]:
        shutil.copy(path, tmp_path / "few")

    def measure_uncertainty(path):
        return np.array([(box["uncertainty"], box["box_uncertainty"]) for box in read_json(path)["annotations"]])

    same, other = (
        measure_uncertainty(
            cucssod.pseudolabel(
                trained.run, tmp_path / "few", out=tmp_path / f"{seed}", keep_all=True, seed=seed, **CPU
            ).out
        )
        for seed in (0, 1)
    )
    np.testing.assert_allclose(same, measure_uncertainty(labels)[-len(same) :], rtol=1e-2, atol=1e-6)
    assert not np.allclose(same, other, rtol=0.05)


def test_eval_matches_classes_by_name_and_images_by_file(labels, trained, shapes, tmp_path):
    truth = read_json(shapes.root / "pool.json")
    ids = {0: 90, 5: 17, 17: 5, 90: 0}
    truth["categories"] = [category | {"id": ids[category["id"]]} for category in truth["categories"]][::-1]
    truth["images"] = [image | {"id": 100 + image["id"]} for image in truth["images"]][::-1]
    for box in truth["annotations"]:
        box.update(category_id=ids[box["category_id"]], image_id=100 + box["image_id"])
    renumbered = write_json(tmp_path / "renumbered.json", truth)
    for source in (labels, trained.run):
        expected = cucssod.evaluate(source, shapes.root / "pool.json", **CPU).map
        assert cucssod.evaluate(source, renumbered, images=shapes.pool, **CPU).map == pytest.approx(expected, abs=1e-4)
        assert expected > 0.1


def test_eval_does_not_match_different_images_with_the_same_name(labels, shapes):
    with pytest.raises(cucssod.InputError, match="no image in common"):
        cucssod.evaluate(labels, shapes.val)  # both have 0001.jpg, in different directories


def test_eval_rejects_ground_truth_given_as_predictions(shapes):
    with pytest.raises(cucssod.InputError, match="no `score`"):
        cucssod.evaluate(shapes.val, shapes.val)


def test_train_reads_pseudo_labels_and_skips_the_rejected(labels, trained, shapes, tmp_path):
    accepted = cucssod.pseudolabel(trained.run, shapes.pool, out=tmp_path / "accepted.json", **CPU).out
    runs = [
        cucssod.train([shapes.labeled, path], out=tmp_path / path.stem, steps=1, **TINY) for path in (labels, accepted)
    ]
    first, second = (read_json(result.run / "data.json")["labeled"] for result in runs)
    accepted = [box for box in read_json(labels)["annotations"] if box["accepted"]]
    assert first == second and first["images"] == 40 + len({box["image_id"] for box in accepted})


def test_existing_output_and_input_are_not_overwritten(labels, trained, shapes):
    before = labels.read_bytes()
    with pytest.raises(cucssod.InputError, match="--overwrite"):
        cucssod.pseudolabel(trained.run, shapes.pool, out=labels)
    with pytest.raises(cucssod.InputError, match="is an input"):
        cucssod.pseudolabel(trained.run, labels, out=labels, overwrite=True)
    assert labels.read_bytes() == before


def test_images_are_ranked_by_uncertainty(trained, shapes, tmp_path):
    shutil.copytree(shapes.pool, pool := tmp_path / "pool")
    (pool / "0001.jpg").rename(pool / "=1+1.jpg")
    (pool / "0002.jpg").write_bytes((pool / "0002.jpg").read_bytes()[:900])
    result = cucssod.uncertainty(trained.run, pool, out=tmp_path / "review", **CPU)
    images, boxes = read_csv_rows(result.ranking), read_csv_rows(result.box_table)
    assert (result.skipped, len(images), len(boxes)) == (["0002.jpg"], 23, result.boxes)
    worst = [
        max((float(b["uncertainty"]) for b in boxes if b["file_name"] == i["file_name"]), default=0) for i in images
    ]
    assert [float(image["max_uncertainty"]) for image in images] == worst
    uncertainties = [float(image["doubt"]) for image in images]
    assert uncertainties == sorted(uncertainties, reverse=True) and uncertainties[0] > 2 * uncertainties[-1]
    assert "'=1+1.jpg" in [image["file_name"] for image in images]
    assert Image.open(result.plot).size == (1200, 504)


def test_empty_detections_are_accepted(trained, shapes, tmp_path):
    result = cucssod.uncertainty(trained.run, shapes.pool, out=tmp_path, min_score=1 - 1e-12, **CPU)
    assert (result.images, result.boxes, result.mean_uncertainty) == (24, 0, None)


def test_model_file_works_without_its_run_directory(trained, shapes, tmp_path):
    alone = shutil.copy(trained.run / "model.safetensors", tmp_path)
    assert cucssod.evaluate(alone, shapes.val, **CPU).map == pytest.approx(trained.map)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [('"width":128', '"width":64', "do not fit"), ('"format":2', '"format":3', "Upgrade"), ("{", "[", "not a whole")],
)
def test_invalid_model_metadata_is_rejected(old, new, cause, trained, shapes, tmp_path):
    with safe_open(source := trained.run / "model.safetensors", "pt") as file:
        metadata = file.metadata()["cucssod"].replace(old, new)
    save_file(load_file(source), tmp_path / "model.safetensors", {"cucssod": metadata})
    with pytest.raises(cucssod.InputError, match=cause):
        cucssod.evaluate(tmp_path, shapes.val, **CPU)
