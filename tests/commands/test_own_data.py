"""`train` and the commands after it, on incomplete, duplicated and dense data."""

import logging
import shutil

import pytest
import torch

import cucssod
from cucssod.data.locate import locate_images
from cucssod.data.read import read_labeled
from cucssod.engine.run_directory import RunDirectory
from cucssod.inference.model_file import load_detector, save_model
from cucssod.methods.tta import PseudoLabelGenerator
from cucssod.models.settings import DropoutSettings
from cucssod.runs import holdout, training_data
from tests.data import exports
from tests.helpers import CPU, read_holdout_datasets, read_json, write_json, write_mosaic_dataset


def read_image_counts(result):
    record = read_json(RunDirectory(result.run).data)
    return record["labeled"]["images"], record["unlabeled"]["images"], record["val"]["images"]


def with_boxes_in(shapes, images, path):
    coco = read_json(shapes.labeled)
    coco["annotations"] = [box for box in coco["annotations"] if box["image_id"] <= images]
    return {"labeled": write_json(path, coco | {"cucssod": None}), "images": shapes.root / "labeled", "steps": 4}


def test_mostly_empty_images_require_the_empty_option(train, shapes, tmp_path):
    options = with_boxes_in(shapes, 3, tmp_path / "few.json") | {"unlabeled": ()}
    with pytest.raises(cucssod.InputError, match=r"37 of 40 images.*--empty background.*--empty unlabeled"):
        train(**options)
    background = train("background", empty="background", **options)
    pool = train("pool", empty="unlabeled", **options)
    assert (background.method, read_image_counts(background)) == ("supervised", (40, 0, 0))
    assert (pool.method, read_image_counts(pool)) == ("soft-teacher-cuc", (3, 37, 0))


def test_images_without_a_voc_file_are_not_treated_as_background(train, tmp_path):
    exports.write_voc_labelimg_renamed(root := tmp_path / "set", source_images := exports.generate_image_specs(0))
    (root / f"{source_images[0].stem}.XML").unlink()
    assert read_image_counts(train(labeled=root, unlabeled=(), steps=1)) == (7, 0, 0)
    assert read_image_counts(train("pool", labeled=root, unlabeled=(), empty="unlabeled", steps=2)) == (6, 2, 0)


@pytest.mark.parametrize(("labeled", "unlabeled"), [(1, 1), (3, 1), (1, 24)])
def test_tiny_dataset_fills_every_batch(labeled, unlabeled, train, shapes, tmp_path):
    (pool := tmp_path / "pool").mkdir()
    for path in sorted(shapes.pool.iterdir())[:unlabeled]:
        shutil.copy(path, pool)
    coco = read_json((options := with_boxes_in(shapes, labeled, tmp_path / "few.json"))["labeled"])
    write_json(options["labeled"], coco | {"images": coco["images"][:labeled]})
    result = train(unlabeled=pool, settings={"batch.labeled": 1, "batch.unlabeled": 4}, **options)
    assert read_image_counts(result) == (labeled, unlabeled, 0) and result.pseudo_labels_used > 0


def test_copies_of_validation_images_stay_out_of_the_unlabeled_data(train, shapes, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    shutil.copytree(shapes.pool, pool := tmp_path / "pool")
    shutil.copy(shapes.root / "val" / "0003.jpg", pool / "renamed.jpg")
    assert read_image_counts(train(unlabeled=pool, val=shapes.val, steps=2)) == (40, 24, 16)
    assert "1 validation images, or copies" in caplog.text


def test_copies_of_held_out_images_are_not_trained_on(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(holdout, "MIN_IMAGES_TO_HOLD_OUT", 10)
    shutil.copytree(shapes.root, tmp_path / "copy")
    sources = [shapes.labeled, tmp_path / "copy" / "labeled.json"]
    labeled, _, val = read_holdout_datasets(sources, 0.1)
    trained_on, held = ({path[-8:] for path in part.paths} for part in (labeled, val))
    assert len(trained_on | held) == 40 and not trained_on & held


def test_holdout_takes_no_class_from_training_and_needs_boxes(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(holdout, "MIN_IMAGES_TO_HOLD_OUT", 10)
    coco = read_json(shapes.labeled)
    coco["categories"] += [{"id": 100 + number, "name": f"rare {number}"} for number in range(20)]
    for number, image in enumerate(coco["images"][:20]):
        box = {"id": 900 + number, "image_id": image["id"], "category_id": 100 + number, "bbox": [4, 4, 9, 9]}
        coco["annotations"].append(box)
    shutil.copytree(shapes.root, tmp_path / "copy")
    labeled, _, val = read_holdout_datasets([write_json(tmp_path / "copy" / "labeled.json", coco)], 0.5)
    assert labeled.class_counts.all() and 5 < len(val) < 20
    assert read_holdout_datasets([shapes.labeled], 0.02)[2] is None


def test_more_labels_do_not_bring_trained_on_images_into_the_holdout(shapes, monkeypatch):
    monkeypatch.setattr(holdout, "MIN_IMAGES_TO_HOLD_OUT", 10)
    (before, _, _), (_, _, held) = (
        read_holdout_datasets(sources, 0.25) for sources in ([shapes.labeled], [shapes.val, shapes.labeled])
    )
    assert len(held) == 14 and len(set(before.paths) & set(held.paths)) <= 2


def test_invalid_boxes_are_reported_before_the_first_step(train, shapes, tmp_path, caplog):
    coco = read_json((options := with_boxes_in(shapes, 40, tmp_path / "bad.json"))["labeled"])
    coco["annotations"].append(coco["annotations"][0] | {"id": 999, "bbox": [4, 4, 0, 9]})
    write_json(options["labeled"], coco)
    warned_in_time = []
    train(watch=lambda status: warned_in_time.append("annotation 999 (image 0001.jpg)" in caplog.text), **options)
    assert warned_in_time[0]


@pytest.mark.parametrize("views", [{"tile": 160, "largest_box": 40}, {}], ids=["tiles", "whole"])
def test_large_dense_image_scores_like_its_parts(views, trained, shapes, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    truth = write_mosaic_dataset(shapes, tmp_path / "sheet", 8, 6)
    detector, metadata = load_detector(RunDirectory(trained.run).model)
    metadata = metadata.model_copy(update={"views": metadata.views.model_copy(update={"size": 8 * 96, **views})})
    save_model(model := tmp_path / "model.safetensors", detector, metadata)
    result = cucssod.evaluate(model, truth, **CPU)
    assert sum(score.boxes for score in result.per_class.values()) > 100
    assert result.map_50 > 0.8 * trained.map_50 > 0.3
    assert "the limit of 100 detections per image was raised" in caplog.text
    assert cucssod.pseudolabel(model, truth, out=tmp_path / "labels.json", keep_all=True, **CPU).boxes > 100


def test_training_raises_detection_limits_for_dense_labels(train, shapes, tmp_path):
    truth = write_mosaic_dataset(shapes, tmp_path / "sheet", 8, 6)
    objects = len(read_json(truth)["annotations"])
    model = load_detector(RunDirectory(train(labeled=truth, unlabeled=(), steps=1).run).model)[1].model
    assert model.detections.limit > objects > 100 and model.rpn.proposals > objects


def test_one_dense_image_does_not_raise_detection_limits(train, shapes, tmp_path):
    run = train(
        labeled=[shapes.labeled, write_mosaic_dataset(shapes, tmp_path / "sheet", 8, 6)], unlabeled=(), steps=1
    ).run
    assert load_detector(RunDirectory(run).model)[1].model.detections.limit == 100


def test_round_labels_every_object_of_a_dense_image(trained, shapes, tmp_path):
    crowd = locate_images(read_labeled(write_mosaic_dataset(shapes, tmp_path / "sheet", 8, 6)))
    detector, metadata = load_detector(RunDirectory(trained.run).model)
    generator = PseudoLabelGenerator(metadata.views.model_copy(update={"size": 8 * 96}), DropoutSettings(), "", None)
    with torch.no_grad():
        predictions = generator.predict_unlabeled_images(detector.eval(), crowd, [0])
    assert len(predictions["image"]) > 100


def test_pseudo_labeled_image_with_only_other_classes_is_not_background(shapes, tmp_path):
    pool = read_json(shapes.root / "pool.json")
    pseudo = write_json(tmp_path / "p.json", pool | {"annotations": [b | {"score": 0.9} for b in pool["annotations"]]})
    sources = training_data.DataSources([pseudo], [], None, [shapes.pool], ["star"], None, None)
    (part,) = training_data.read_labeled_parts(sources).parts
    assert part.image_counts.all() and 0 < len(part) < len(pool["images"])


def test_tiled_run_trains_validates_and_audits(train, shapes, tmp_path):
    truth, other = (
        write_mosaic_dataset(shapes, tmp_path / "a", 4, 3),
        write_mosaic_dataset(shapes, tmp_path / "b", 3, 3),
    )
    settings = {"views.size": "auto", "views.auto_sizes": [64, 96], "views.auto_tile": 128, "log.every": 1}
    result = train(labeled=truth, unlabeled=truth, unlabeled_truth=truth, val=other, settings=settings, steps=4)
    assert load_detector(RunDirectory(result.run).model)[1].views.tile == 128
    assert result.map is not None and any(row.get("audit/missed") for row in RunDirectory(result.run).read_metrics())
