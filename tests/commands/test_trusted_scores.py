"""Scores on training images, against a model's labels, and over runs that are not repeats."""

import shutil

import pytest
import tomlkit
from PIL import Image

import cucssod
from cucssod.runs.repeats import group_repeats
from tests.helpers import CPU, read_json, write_clips, write_json


@pytest.fixture
def mixed_labels(shapes, tmp_path):
    """The validation images, and recompressed copies of the first five training images."""
    val, labeled = read_json(shapes.val), read_json(shapes.labeled)
    directory = shutil.copytree(shapes.root / "val", tmp_path / "mixed")
    for image in labeled["images"][:5]:
        name = f"copy-{image['file_name']}"
        Image.open(shapes.root / "labeled" / image["file_name"]).save(directory / name, quality=70)
        val["images"].append(image | {"id": 1000 + image["id"], "file_name": name})
        boxes = [box for box in labeled["annotations"] if box["image_id"] == image["id"]]
        val["annotations"] += [box | {"id": 1000 + box["id"], "image_id": 1000 + image["id"]} for box in boxes]
    return write_json(directory / "labels.json", val | {"cucssod": None})


def test_eval_also_scores_the_unseen_images(trained, shapes, mixed_labels, tmp_path, caplog):
    clean = cucssod.evaluate(trained.run, shapes.val, **CPU)
    assert (clean.training_images, clean.unseen_score) == (0, None) and "WARNING" not in caplog.text
    mixed = cucssod.evaluate(trained.run, mixed_labels, out=tmp_path / "page", **CPU)
    assert (mixed.images, mixed.training_images, mixed.unseen_score) == (21, 5, pytest.approx(clean.map, abs=1e-3))
    assert "trained on 5 of these 21" in (tmp_path / "page" / "evaluation.html").read_text(encoding="utf-8")
    model_file = shutil.copy(trained.run / "model.safetensors", tmp_path)
    training_result = cucssod.evaluate(model_file, shapes.labeled, **CPU)
    assert (training_result.training_images, training_result.unseen_score) == (40, None)


def test_eval_of_a_segmenter_scores_the_unseen_images_too(segmenter, drawn_masks, tmp_path):
    mixed = shutil.copytree(drawn_masks / "val", tmp_path / "mixed")
    shutil.copy(drawn_masks / "classes.txt", mixed)
    for name in ("images/0001.jpg", "masks/0001.png"):
        shutil.copy(drawn_masks / "train" / name, mixed / name.replace("0001", "copy"))
    result = cucssod.evaluate(segmenter.run, mixed, **CPU)
    assert (result.training_images, result.unseen_score) == (1, pytest.approx(segmenter.miou, abs=1e-3))


def test_pseudolabel_measures_its_precision_on_unseen_images_only(trained, shapes, mixed_labels, tmp_path):
    def measure_precision(val):
        result = cucssod.pseudolabel(trained.run, shapes.pool, val=val, out=tmp_path / "a.json", overwrite=True, **CPU)
        return result.expected_precision, result.expected_recall

    assert measure_precision(mixed_labels) == measure_precision(shapes.val)
    with pytest.raises(cucssod.InputError, match="was trained on these images"):
        measure_precision(shapes.labeled)


def test_uncertainty_names_the_training_images_among_its_labels(trained, mixed_labels, tmp_path, caplog):
    cucssod.uncertainty(trained.run, mixed_labels, out=tmp_path / "review", **CPU)
    assert "trained on 5 of these 21" in caplog.text


def test_models_labels_are_rejected_as_ground_truth(trained, shapes, tmp_path):
    predicted = write_clips(tmp_path / "predicted", range(2), score=0.9)
    with pytest.raises(cucssod.InputError, match=r"DATA .* a model's predictions"):
        cucssod.evaluate(trained.run, predicted, **CPU)
    with pytest.raises(cucssod.InputError, match=r"--val .* a model's predictions"):
        cucssod.pseudolabel(trained.run, shapes.pool, val=predicted, out=tmp_path / "labels.json", **CPU)


def write_run(path, seed=0, steps=100, init=None, source="labels.json", fingerprint="a", val_source="val.json"):
    path.mkdir()
    (path / "config.toml").write_text(tomlkit.dumps({"seed": seed, "budget": {"steps": steps}}))
    write_json(path / "summary.json", {"method": "supervised"})
    record = {
        "labeled": {"source": source, "images": 50, "fingerprint": fingerprint},
        "unlabeled": {"source": None, "images": 0, "fingerprint": "none"},
        "val": {"source": val_source, "images": 9, "fingerprint": fingerprint if val_source == source else "v"},
    }
    write_json(path / "data.json", record | {"start": {"weights": None, "init": init}})
    return path


@pytest.mark.parametrize(
    ("first", "second", "is_repeat"),
    [
        ({}, {"seed": 1}, True),
        ({"source": "a/set.1@5.json"}, {"source": "a/set.2@5.json", "fingerprint": "b"}, True),
        ({"val_source": "labels.json"}, {"seed": 1, "val_source": "labels.json", "fingerprint": "b"}, True),
        ({}, {}, False),
        ({}, {"seed": 1, "init": "first"}, False),
        ({}, {"seed": 1, "steps": 200}, False),
        ({}, {"seed": 1, "fingerprint": "b"}, False),
        ({"source": "set.1@5.json"}, {"source": "other.2@5.json", "fingerprint": "b"}, False),
    ],
    ids=["seed", "fold", "holdout", "copy", "continued", "longer", "corrected labels", "other dataset"],
)
def test_only_seeds_and_folds_are_repeats(first, second, is_repeat, tmp_path):
    runs = [write_run(tmp_path / "first", **first), write_run(tmp_path / "second", **second)]
    assert list(group_repeats(runs).values()) == ([runs] if is_repeat else [runs[:1], runs[1:]])
