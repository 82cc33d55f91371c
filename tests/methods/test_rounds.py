"""Tests of SoftTeacher-CUC with self-training in rounds."""

import json
import logging
import shutil
import subprocess
from functools import partial

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

import cucssod
from cucssod.engine.run_directory import RunDirectory
from cucssod.inference.model_file import load_detector, save_model
from cucssod.methods import CucInRounds, Filter, rounds
from cucssod.methods.pseudo_label_metrics import OUTCOMES
from cucssod.methods.tta import concat_columns
from cucssod.models.roi_feature_extractor import BoxEncoder
from cucssod.structures import ImageBatch
from cucssod.tasks import training
from tests.helpers import (
    TINY,
    TINY_OPTIONS,
    TORCHRUN,
    as_boxes,
    as_options,
    assert_same_weights,
    create_random_images,
    load_checkpoint_weights,
    read_json,
    stop_in,
    write_json,
)

ENCODER = "test_vit"


@pytest.fixture(scope="module")
def encoder_weights(tmp_path_factory):
    torch.manual_seed(0)
    save_file(timm.create_model(ENCODER).state_dict(), path := tmp_path_factory.mktemp("encoder") / "vit.safetensors")
    return path


@pytest.fixture
def settings(encoder_weights):
    round_settings = {"rounds.count": 1, "rounds.encoder": ENCODER, "rounds.encoder_weights": str(encoder_weights)}
    return round_settings | {"batch.labeled": 2, "batch.unlabeled": 2, "teacher.burn_in": 0, "views.paste": 2}


@pytest.fixture
def train(trained, shapes, settings, tmp_path, monkeypatch):
    monkeypatch.setattr("cucssod.engine.trainer.IMAGES_PER_SHARD", 8)
    monkeypatch.setattr(rounds, "STEPS_PER_PREDICTION", 0.1)

    def train(out="run", overrides=None, unlabeled=shapes.pool, **options):
        options = {"steps": 4, "init": trained.run, "settings": settings | (overrides or {})} | options
        return cucssod.train(shapes.labeled, unlabeled, out=tmp_path / out, **options, **TINY)

    return train


def read_last_metrics(result):
    return RunDirectory(result.run).read_metrics()[-1]


def test_box_features_pool_the_cells_inside_the_box(encoder_weights):
    encoder, images = BoxEncoder(ENCODER, encoder_weights), create_random_images((96, 64))
    (cells,) = encoder.backbone(encoder.backbone.preprocess_images(ImageBatch.from_images(images, (), 16)))
    box_cells = torch.nn.functional.layer_norm(cells[0, :, 1:4, 2:5].flatten(1).T, cells.shape[1:2])
    features = encoder(images, as_boxes(torch.tensor([[[32.0, 16, 80, 64]]])))
    torch.testing.assert_close(features[0, 0], torch.cat([box_cells.mean(0), box_cells[4]]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("encoder", [ENCODER, ""])
def test_pseudo_boxes_are_accurate_and_audit_does_not_affect_weights(encoder, train, shapes):
    audited = train("audited", {"rounds.encoder": encoder}, unlabeled_truth=shapes.root / "pool.json")
    row = read_last_metrics(audited)
    pseudo_box_count = sum(row[f"audit/{outcome}"] for outcome in ("correct", "wrong_class", "poor_box", "background"))
    assert pseudo_box_count == pytest.approx(row["pseudo/cuc"]) == sum(row[f"class/{label}"] for label in range(4))
    for label in range(4):
        counts = {outcome: row[f"class_audit/{label}/{outcome}"] for outcome in OUTCOMES}
        ground_truth_count = sum(
            box["category_id"] == (0, 5, 17, 90)[label] for box in read_json(shapes.root / "pool.json")["annotations"]
        )
        assert counts["correct"] + counts["missed"] == pytest.approx(ground_truth_count / 24)
        assert sum(counts.values()) - counts["missed"] == pytest.approx(row[f"class/{label}"])
    assert row["audit/precision"] > 0.7 and row["audit/recall"] > 0.6 and audited.pseudo_labels_used > 8
    assert_same_weights(
        load_checkpoint_weights(audited.run), load_checkpoint_weights(train("plain", {"rounds.encoder": encoder}).run)
    )


def test_resume_in_every_stage_gives_identical_weights(train):
    train = partial(train, overrides={"rounds.count": 2, "teacher.burn_in": 0.25, "optimizer.rate": 1e-4}, steps=12)
    uninterrupted, stages = train("whole"), ["burn-in", "labeled-1", "pool-1", "semi-supervised", "labeled-2", "pool-2"]
    for stage in stages:
        with pytest.raises(cucssod.Interrupted):
            train("broken", resume=True, watch=stop_in(stage))
    resumed = train("broken", resume=True)
    assert resumed.pseudo_labels_used == uninterrupted.pseudo_labels_used > 0
    assert_same_weights(load_checkpoint_weights(uninterrupted.run), load_checkpoint_weights(resumed.run))


def test_weighted_loss_and_custom_filter_apply(train):
    class FirstClassOnly(CucInRounds):
        def filters(self, candidates):
            return [*super().filters(candidates), Filter("first", candidates.labels == 0, ("box",))]

    train = partial(train, overrides={"cuc.filter": False})
    custom, default = read_last_metrics(train("own", method=FirstClassOnly)), read_last_metrics(train("plain"))
    assert (
        0 < custom["pseudo/first"] == pytest.approx(default["class/0"])
        and custom["pseudo/used"] < default["pseudo/used"]
    )
    unweighted = read_last_metrics(train("unweighted", overrides={"cuc.filter": False, "cuc.weighted_loss": False}))
    assert unweighted["loss/unlabeled_class"] != default["loss/unlabeled_class"]


def test_warning_names_threshold_that_rejects_all_boxes(train):
    result = train(overrides={"pseudo.class_score": 1})
    assert result.pseudo_labels_used == 0 and "class_score" in result.warnings[0] and "best score" in result.warnings[0]


def test_run_without_detections_trains_on_labeled_images(train, tmp_path):
    (tmp_path / "pool").mkdir()
    Image.new("RGB", (3, 2)).save(tmp_path / "pool" / "speck.png")
    result = train(unlabeled=tmp_path / "pool")
    assert result.steps == 4 and "No pseudo-box was used" in result.warnings[0]


@pytest.mark.parametrize("budget", [{"steps": None, "minutes": 0.06}, {"steps": 4}])
def test_too_few_pseudo_labeled_images_are_skipped(budget, train, shapes, tmp_path):
    (unlabeled := tmp_path / "pool").mkdir()
    for path in sorted(shapes.pool.iterdir())[:3]:
        shutil.copy(path, unlabeled)
    result = train(unlabeled=unlabeled, **budget)
    assert result.pseudo_labels_used == 0 and "beside 40 labelled" in result.warnings[0]
    assert "loss/unlabeled_class" not in read_last_metrics(result)


def test_a_stored_box_counts_once_however_often_it_is_trained_on(train, shapes, caplog):
    caplog.set_level(logging.INFO)
    result = train(steps=20)  # 40 views of 24 images
    assert f"Round 1 found {result.pseudo_labels_used} pseudo-boxes" in caplog.text


def test_label_refinement_is_fitted_only_on_ground_truth(trained, shapes, settings, large_pool, tmp_path):
    coco = read_json(shapes.root / "pool.json")
    boxes = [box | {"score": 0.9} for box in coco["annotations"]]
    predicted = write_json(tmp_path / "predicted.json", coco | {"annotations": boxes, "cucssod": None})
    options = TINY | {"steps": 4, "init": trained.run, "settings": settings, "images": shapes.pool}
    encoded_paths = []

    class Recording(CucInRounds):
        def build_label_stage(self, name, images, *arguments):
            encoded_paths.extend(images.paths if name == "labeled-1" else [])
            return super().build_label_stage(name, images, *arguments)

    cucssod.train([predicted, shapes.labeled], large_pool, out=tmp_path / "mixed", method=Recording, **options)
    assert encoded_paths == list(map(str, sorted((shapes.root / "labeled").iterdir())))
    assert cucssod.train(predicted, large_pool, out=tmp_path / "predicted", **options).steps == 4


def test_rounds_train_a_single_class(train, shapes):
    result = train(classes=["star"], val=shapes.val, steps=8, overrides={"optimizer.rate": 1e-5})
    assert result.pseudo_labels_used > 0 and result.map > 0.2


def test_burn_in_model_is_selected_if_rounds_lower_the_score(train, shapes):
    class Harmful(CucInRounds):
        def compute_offline_losses(self, batch, pseudo_labels):
            for model in (self.student, self.teacher):
                model.roi_head.classifier.weight.data.zero_()
            return super().compute_offline_losses(batch, pseudo_labels)

    result = train(method=Harmful, val=shapes.val, overrides={"teacher.burn_in": 0.5, "optimizer.rate": 1e-9})
    assert result.kept_step <= 2 and result.map > 0.2 and "did not help" in result.warnings[-1]


def test_failed_encoder_download_warns_and_training_continues(train):
    result = train(overrides={"rounds.encoder": "test_vit2", "rounds.encoder_weights": ""})
    assert result.pseudo_labels_used > 0 and "rounds.encoder_weights" in result.warnings[-1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"rounds.encoder": "nonesuch"}, "rounds.encoder: timm"), ({"rounds.encoder_weights": "gone"}, "no such file")],
)
def test_invalid_encoder_is_rejected_before_any_write(overrides, message, train, tmp_path):
    with pytest.raises(cucssod.InputError, match=message):
        train(overrides=overrides)
    assert not (tmp_path / "run").exists()


def test_the_encoder_is_fetched_before_the_first_step(train, monkeypatch, encoder_weights):
    events = []
    monkeypatch.setattr("cucssod.methods.tta.fetch_weights", lambda *_: events.append("fetch") or encoder_weights)
    overrides = {"rounds.encoder_weights": "", "teacher.burn_in": 0.25}
    train(overrides=overrides, watch=lambda status: events.append(status.stage))
    assert events[:2] == ["fetch", "burn-in"]


def test_untrained_model_is_rejected_as_first_teacher(train, tmp_path):
    with pytest.raises(cucssod.InputError, match=r"teacher\.burn_in=0"):
        train(init=None)
    assert not (tmp_path / "run").exists()


def test_resume_within_label_stage_works_without_encoder(train, encoder_weights, tmp_path):
    overrides = {"rounds.encoder_weights": str(copy := shutil.copy(encoder_weights, tmp_path))}
    with pytest.raises(cucssod.Interrupted):
        train(overrides=overrides, watch=stop_in("pool-1"))
    (tmp_path / copy).unlink()
    result = train(overrides=overrides, resume=True)
    widths = [shard["features"].shape[1] for _, shard in RunDirectory(result.run).labels.iter_shards("pool-1")]
    assert widths[0] > widths[-1] == 0 and result.pseudo_labels_used > 0


@pytest.mark.parametrize(
    ("unit", "length", "tile"), [("minutes", 1e-4, 0), ("minutes", 0.06, 0), ("minutes", 0.06, 64), ("steps", 8, 0)]
)
def test_run_shorter_than_minimum_burn_in_stays_supervised(unit, length, tile, train, shapes, monkeypatch):
    monkeypatch.setattr(rounds, "MIN_UNLABELED_RATIO", 0)
    overrides = {"teacher.burn_in": 0.25, "views.tile": tile}
    train = partial(train, overrides=overrides, val=shapes.val, **{"steps": None} | {unit: length})
    from_scratch = train(init=None, baseline=True)
    assert {row["stage"] for row in RunDirectory(from_scratch.run).read_metrics()} == {
        "burn-in"
    } and from_scratch.map is not None
    assert f"Raise --{unit}" in from_scratch.warnings[0] and "were not used" in from_scratch.baseline.verdict
    assert train("from a model").pseudo_labels_used > 0


def test_resumed_run_with_init_has_no_minimum_burn_in(train, monkeypatch):
    min_steps, trainer = [], training.Trainer
    monkeypatch.setattr(
        training, "Trainer", lambda *arguments: min_steps.append(arguments[1][0].min_steps) or trainer(*arguments)
    )
    train = partial(train, overrides={"teacher.burn_in": 0.5})
    with pytest.raises(cucssod.Interrupted):
        train(watch=stop_in("burn-in"))
    train(init=None, resume=True)
    assert min_steps == [0, 0]


def test_two_processes_label_disjoint_shards(trained, shapes, large_pool, settings, tmp_path):
    options = ["--labeled", shapes.labeled, "--unlabeled", large_pool, "--init", trained.run, "--out", tmp_path]
    options += ["--steps", "70", "--json", *TINY_OPTIONS, *as_options(settings)]
    process = subprocess.run([*TORCHRUN, "-m", "cucssod", "train", *options], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    shard_indices = [shard["seen"] for _, shard in RunDirectory(tmp_path).labels.iter_shards("pool-1")]
    assert len(shard_indices) == 2 and len(np.unique(np.concatenate(shard_indices))) == 70
    assert json.loads(process.stdout)["pseudo_labels_used"] > 70


def record_pseudo_labels(pseudo_label_sets):
    class Recording(CucInRounds):
        def load_pseudo_labels(self, data, round_number):
            pseudo_label_sets.append(super().load_pseudo_labels(data, round_number))
            return pseudo_label_sets[-1]

    return Recording


def test_rejected_boxes_above_ignore_score_become_ignore_regions(train):
    pseudo_label_sets = []
    for name, class_score, ignore_score in (("low", 0.2, 1), ("high", 0.8, 0.2)):
        overrides = {"pseudo.class_score": class_score, "rounds.ignore_score": ignore_score, "cuc.filter": False}
        train(name, overrides, method=record_pseudo_labels(pseudo_label_sets))
    low, high = (pseudo_labels.dataset for pseudo_labels in pseudo_label_sets)
    low = low.select_subset(np.isin(low.paths, high.paths))
    expected = low.boxes[low.boxes.score <= 0.8]
    assert len(expected) and not len(low.ignore_regions)
    assert sorted(high.ignore_regions.xywh.tolist()) == sorted(expected.xywh.tolist())


def test_jitter_penalty_rejects_and_downweights_boxes_that_move_between_views(train):
    pseudo_label_sets = []
    overrides = {"rounds.jitter_penalty": 30, "rounds.ignore_score": 0, "cuc.max_uncertainty": 1, "rounds.encoder": ""}
    result = train(overrides=overrides, method=record_pseudo_labels(pseudo_label_sets))
    accepted, ignored = pseudo_label_sets[0].dataset.boxes, pseudo_label_sets[0].dataset.ignore_regions
    assert (accepted.score * (1 - accepted.uncertainty)).min() > 0.4 < ignored.score.max()
    assert (ignored.score * (1 - ignored.uncertainty)).max() <= 0.4
    stored = concat_columns([dict(shard) for _, shard in RunDirectory(result.run).labels.iter_shards("pool-1")])
    indices = np.abs(accepted.xyxy[:, None] - stored["xyxy"]).sum(2).argmin(1)
    expected = (1 - stored["uncertainty"][indices]) * np.exp(-30 * stored["jitter"][indices])
    np.testing.assert_allclose(1 - accepted.uncertainty, expected, rtol=1e-4)


def test_rounds_label_tiles(train, shapes):
    overrides = {"views.tile": 64, "views.largest_box": 8}
    row = read_last_metrics(train(overrides=overrides, unlabeled_truth=shapes.root / "pool.json"))
    assert row["stored_boxes"] > 10 and row["audit/precision"] > 0.5 and row["loss/unlabeled_class"] > 0


def test_external_teacher_labels_for_an_untrained_student_and_is_not_needed_to_resume(train, trained, shapes, tmp_path):
    teacher = shutil.copy(trained.run / "model.safetensors", tmp_path)
    overrides = {"rounds.teacher": teacher, "views.size": 64, "model.pyramid.width": 16}
    train = partial(train, init=None, overrides=overrides, steps=24, unlabeled_truth=shapes.root / "pool.json")
    with pytest.raises(cucssod.Interrupted):
        train(watch=stop_in("semi-supervised"))
    (tmp_path / teacher).unlink()
    row = read_last_metrics(train(resume=True))
    assert row["audit/precision"] > 0.7 and row["audit/recall"] > 0.6


def test_classes_that_the_external_teacher_lacks_are_labeled_by_the_student(train, trained, shapes, tmp_path):
    detector, metadata = load_detector(trained.run / "model.safetensors")
    # The teacher knows the first two classes in swapped order, and has other names for the rest.
    first, second, *others = metadata.classes
    detector.roi_head.classifier.weight[[0, 1]] = detector.roi_head.classifier.weight[[1, 0]]
    detector.roi_head.classifier.bias[[0, 1]] = detector.roi_head.classifier.bias[[1, 0]]
    classes = [second, first, *(category._replace(name=f"other {category.id}") for category in others)]
    save_model(teacher := tmp_path / "teacher.safetensors", detector, metadata.model_copy(update={"classes": classes}))
    options = {"steps": 24, "unlabeled_truth": shapes.root / "pool.json"}
    own = read_last_metrics(train("own", {"rounds.encoder": ""}, **options))
    mixed = read_last_metrics(train("mixed", {"rounds.teacher": str(teacher)}, **options))
    for key in (f"class_audit/{label}/correct" for label in range(4)):
        assert mixed[key] == pytest.approx(own[key], abs=2 / 24) and own[key] > 4 / 24

    save_model(
        teacher,
        detector,
        metadata.model_copy(update={"classes": classes[2:] + [c._replace(name=c.name + "?") for c in classes[:2]]}),
    )
    with pytest.raises(cucssod.InputError, match="has none of the classes"):
        train("refused", {"rounds.teacher": str(teacher)})
    assert not (tmp_path / "refused").exists()
