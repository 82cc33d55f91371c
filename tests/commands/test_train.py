import json
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cucssod
from cucssod.engine.run_directory import RunDirectory
from cucssod.engine.state import TrainerState
from cucssod.inference.model_file import load_detector
from cucssod.methods import SoftTeacherCUC
from cucssod.metrics.bootstrap import Difference
from cucssod.runs import holdout
from cucssod.tasks.detection.training import DetectionTrainingJob
from tests.helpers import (
    LOW_THRESHOLD_SETTINGS,
    SMALL_BATCH,
    TINY_OPTIONS,
    TORCHRUN,
    as_options,
    assert_same_weights,
    build_tiny_method,
    load_checkpoint_weights,
    read_holdout_datasets,
    read_json,
    stop_after,
    write_json,
)


def test_run_learns_and_writes_its_files(trained, shapes):
    assert trained.map > 0.2 and trained.pseudo_labels_used > 0
    assert {file.name for file in trained.run.iterdir() if file.name != ".lock"} == {
        "config.toml", "data.json", "metrics.jsonl", "model.safetensors", "report.html", "state.pt", "summary.json",
        "training-images.npz",
    }  # fmt: skip
    rows = RunDirectory(trained.run).read_metrics()
    scores = [[row[key] for row in rows if key in row] for key in ("val/teacher/map", "val/student/map")]
    assert min(map(max, scores)) > 0.2 and trained.map == max(map(max, scores))
    assert cucssod.evaluate(trained.run, shapes.val, device="cpu", precision="fp32").map == pytest.approx(trained.map)
    assert (
        read_json(trained.run / "summary.json")["kept_step"] == load_detector(trained.run / "model.safetensors")[1].step
    )


@pytest.mark.parametrize("step", [3, 4, 6, 10])  # the burn-in ends after step 4
def test_resumed_run_equals_an_uninterrupted_one(train, shapes, step):
    unbroken = train("unbroken", val=shapes.val)
    with pytest.raises(cucssod.Interrupted, match=f"step {step}"):
        train(val=shapes.val, watch=stop_after(step))
    steps = []
    resumed = train(val=shapes.val, resume=True, watch=lambda status: steps.append(status.step))
    assert (resumed.resumed_from_step, steps) == (step, list(range(step + 1, 11)))
    assert resumed.pseudo_labels_used == unbroken.pseudo_labels_used > 0
    assert_same_weights(load_checkpoint_weights(resumed.run), load_checkpoint_weights(unbroken.run))
    assert (resumed.run / "model.safetensors").read_bytes() == (unbroken.run / "model.safetensors").read_bytes()


def test_resume_starts_a_run_and_then_finds_it_finished(train):
    first = train(resume=True)
    written = (first.run / "state.pt").stat().st_mtime_ns
    again = train(resume=True)
    assert (first.resumed_from_step, again.resumed_from_step, again.steps) == (0, 10, 10)
    assert (first.run / "state.pt").stat().st_mtime_ns == written


def test_another_run_is_never_overwritten(train, shapes):
    run = train().run
    before = {file: file.read_bytes() for file in run.iterdir()}
    for options, cause in [
        ({}, "holds another run"),
        ({"resume": True, "seed": 1}, "seed = 0, not 1"),
        ({"resume": True, "method": "soft-teacher"}, "method = 'soft-teacher-cuc'"),
        ({"resume": True, "labeled": shapes.val}, "other --labeled data"),
    ]:
        with pytest.raises(cucssod.InputError, match=cause):
            train(**options)
    assert {file: file.read_bytes() for file in run.iterdir()} == before


def test_two_runs_cannot_share_a_directory(train):
    errors = []

    def start_second_run(status):
        with pytest.raises(cucssod.InputError) as error:
            train(resume=True, steps=1)
        errors.append(error)

    assert train(steps=1, watch=start_second_run).steps == 1
    assert len(errors) == 1 and errors[0].match("in use")


def test_runs_config_repeats_it_and_another_seed_does_not(train, shapes, tmp_path):
    first = train()
    options = {"config": first.run / "config.toml", "device": "cpu", "precision": "fp32"}
    again = cucssod.train(shapes.labeled, shapes.pool, out=tmp_path / "again", **options)
    assert_same_weights(load_checkpoint_weights(first.run), load_checkpoint_weights(again.run))
    name = "student.rpn.conv.weight"
    assert not torch.equal(
        load_checkpoint_weights(first.run)[name], load_checkpoint_weights(train("other", seed=1).run)[name]
    )


def test_annotations_of_the_unlabeled_images_change_nothing(train, shapes):
    with_truth, bare = train("a", unlabeled=shapes.root / "pool.json"), train("b", unlabeled=shapes.pool)
    assert_same_weights(load_checkpoint_weights(with_truth.run), load_checkpoint_weights(bare.run))


def test_without_unlabeled_images_training_is_supervised(train):
    result = train(unlabeled=())
    assert (result.method, result.pseudo_labels_used, result.map) == ("supervised", 0, None)


def test_filter_that_rejects_every_box_is_reported(train):
    result = train(settings={"pseudo.class_score": 1, "pseudo.rpn_score": 1, "pseudo.max_jitter": 0})
    assert result.pseudo_labels_used == 0
    assert "class_score filter; the teacher's best score was 0." in result.warnings[0]
    assert "No pseudo-box was used" in (result.run / "report.html").read_text()


def test_tenth_of_a_large_set_is_held_out_unless_val_is_none(train, monkeypatch):
    monkeypatch.setattr(holdout, "MIN_IMAGES_TO_HOLD_OUT", 40)
    monkeypatch.setattr(holdout, "MIN_BOXES_TO_HOLD_OUT", 4)
    for val, expected in [(None, (36, 4)), ("none", (40, 0))]:
        data = read_json(train(str(val), val=val, steps=1).run / "data.json")
        assert (data["labeled"]["images"], data["val"]["images"]) == expected


def test_validation_images_stay_out_of_the_unlabeled_data(train, shapes):
    result = train(unlabeled=[shapes.pool, shapes.root / "val"], val=shapes.val, steps=1)
    assert read_json(result.run / "data.json")["unlabeled"]["images"] == 24


def test_labeled_images_stay_out_of_the_unlabeled_data_unless_they_are_all_of_it(train, shapes, caplog):
    for name, pool, images in [("more", [shapes.pool], 24), ("alone", [], 40)]:
        result = train(name, unlabeled=[*pool, shapes.root / "val" / ".." / "labeled"], steps=1)
        assert read_json(result.run / "data.json")["unlabeled"]["images"] == images
        assert ("is also labelled" in caplog.text) == (not pool)


def test_labels_with_no_box_to_learn_from_are_rejected(train, shapes, tmp_path):
    coco = read_json(shapes.labeled)
    crowds = coco | {"annotations": [box | {"iscrowd": 1} for box in coco["annotations"]]}
    with pytest.raises(cucssod.InputError, match=r"crowds\.json has no box to learn from"):
        train(labeled=write_json(tmp_path / "crowds.json", crowds), images=shapes.root / "labeled")


@pytest.mark.slow
def test_plan_and_saved_model_are_printed(cli, shapes, tmp_path):
    options = ["--labeled", shapes.labeled, "--unlabeled", shapes.pool, "--out", tmp_path, "--steps", 3]
    said = " ".join(cli("train", *options, *TINY_OPTIONS, *as_options(SMALL_BATCH)).output.split())
    for words in (
        "at rate 0.003, cosine decay",
        "Burn-in takes 40%",
        "up to 15% of the",
        "Saved the teacher of step 3",
    ):
        assert words in said


@pytest.mark.parametrize(("teacher", "warned"), [(0, True), (0.2, False)])
def test_teacher_worse_than_its_student_is_reported(teacher, warned):
    scores = [{"step": 9, "role": "student", "map": 0.3}, {"step": 9, "role": "teacher", "map": teacher}]
    assert ("teacher" in build_tiny_method().get_warnings(TrainerState(validations=scores))) == warned


def test_boxes_in_fractions_of_the_image_are_rejected(train, shapes, tmp_path):
    coco = read_json(shapes.labeled)
    for box in coco["annotations"]:
        box["bbox"] = [value / 96 for value in box["bbox"]]
    with pytest.raises(cucssod.InputError, match="fractions"):
        train(labeled=write_json(tmp_path / "fractions.json", coco), images=shapes.root / "labeled")


def test_divergent_learning_rate_raises_an_error(train):
    with pytest.raises(cucssod.RunError, match=r"diverged.*step \d"):
        train(settings={"optimizer.name": "sgd", "optimizer.rate": 1e12})


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_reduced_precision_trains(train, precision):
    result = train(precision=precision, steps=3)
    assert result.pseudo_labels_used > 0
    assert all(tensor.dtype in (torch.float32, torch.int64) for tensor in load_checkpoint_weights(result.run).values())


@pytest.mark.parametrize("preset", ["cpu", "gpu", "paper"])
def test_each_preset_takes_a_step(train, preset, monkeypatch):
    monkeypatch.setattr("cucssod.methods.rounds.MIN_UNLABELED_RATIO", 0)  # two steps label one image
    settings = {"model.backbone.name": "test_resnet", "model.roi.width": 32, "model.pyramid.width": 16}
    settings["rounds.after_steps"] = 0
    result = train(
        preset=preset, config=None, size=64, steps=2, settings=settings | {"model.backbone.pretrained": False}
    )
    assert result.steps == 2 and result.pseudo_labels_used > 0


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot catch SIGTERM")
@pytest.mark.slow
def test_sigterm_saves_the_state_and_exits_with_143(shapes, tmp_path):
    options = ["--labeled", shapes.labeled, "--out", tmp_path, "--steps", "100000", *TINY_OPTIONS]
    with subprocess.Popen([sys.executable, "-m", "cucssod", "train", *options], stderr=subprocess.PIPE) as process:
        while process.poll() is None and not RunDirectory(tmp_path).get_metrics_size():
            time.sleep(0.1)
        process.terminate()
        assert b"--resume" in process.communicate()[1]
    assert process.returncode == 143
    assert RunDirectory(tmp_path).load_state()["position"]["step"] >= 10


TWO_RANKS = """
import os, sys, torch
from cucssod.methods import Filter, SoftTeacherCUC

class OneRankStarves(SoftTeacherCUC):
    def filters(self, candidates):
        return [*super().filters(candidates), Filter("rank", candidates.mask & (os.environ["RANK"] == "0"))]

    def build_stages(self, data):
        import atexit
        atexit.register(lambda: torch.save(self.state_dict(), f"rank{os.environ['RANK']}.pt"))
        return super().build_stages(data)
"""


@pytest.mark.slow
def test_two_processes_end_with_equal_weights_though_one_has_no_pseudo_box(shapes, tmp_path):
    (tmp_path / "starving.py").write_text(TWO_RANKS)
    options = ["--labeled", shapes.labeled, "--unlabeled", shapes.pool, "--val", shapes.val, "--out", "run", "--json"]
    options += [
        "--method",
        "starving:OneRankStarves",
        "--steps",
        "6",
        *TINY_OPTIONS,
        *as_options(LOW_THRESHOLD_SETTINGS | SMALL_BATCH),
    ]
    done = subprocess.run([*TORCHRUN, "-m", "cucssod", "train", *options], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["pseudo_labels_used"] > 0
    assert_same_weights(*(torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2)))


def test_init_starts_from_an_earlier_model_whatever_the_order_of_the_classes(train, trained, shapes, tmp_path):
    coco = read_json(shapes.labeled)
    reordered = write_json(tmp_path / "reordered.json", coco | {"categories": np.roll(coco["categories"], 1).tolist()})
    options = {"labeled": reordered, "unlabeled": (), "images": shapes.root / "labeled", "init": trained.run}
    result = train(val=shapes.val, steps=1, settings={"optimizer.rate": 1e-9}, **options)
    assert result.map == pytest.approx(trained.map, abs=0.03)  # batch norm's statistics move a little
    with pytest.raises(cucssod.InputError, match=r"another shape.* settings: model.roi.width=\d+\.$"):
        train("wider", settings={"model.roi.width": 16}, **options)


def test_init_model_is_saved_if_training_only_degrades_it(train, trained, shapes):
    result = train(unlabeled=(), val=shapes.val, init=trained.run, steps=4, settings={"optimizer.rate": 0.05})
    assert (result.kept_step, result.map) == (0, pytest.approx(trained.map)) and "--init is kept" in result.warnings[0]
    assert cucssod.evaluate(result.run, shapes.val, device="cpu", precision="fp32").map == pytest.approx(trained.map)


def test_default_length_follows_the_data_and_survives_a_changed_unlabeled_set(train, shapes, tmp_path):
    pool = shutil.copytree(shapes.pool, tmp_path / "pool")
    terms = {"base_steps": 2, "steps_per_labeled_image": 0.1, "steps_per_unlabeled_image": 0.25}
    options = {"unlabeled": pool, "steps": None, "settings": {f"budget.auto_{key}": terms[key] for key in terms}}
    with pytest.raises(cucssod.Interrupted):
        train(watch=stop_after(3), **options)
    for path in sorted(pool.iterdir())[:12]:
        path.unlink()
    assert train(resume=True, **options).steps == 2 + 40 // 10 + 24 // 4


def test_default_length_reaches_the_unlabeled_data_even_at_its_upper_limit(train):
    settings = {"budget.auto_max_steps": 6, "rounds.count": 1, "rounds.encoder": ""}
    stages = [row["stage"] for row in RunDirectory(train(steps=None, settings=settings).run).read_metrics()]
    assert stages == ["burn-in", "semi-supervised"]


def test_init_transfers_shared_classes_when_the_class_list_changes(train, trained, shapes, tmp_path):
    coco = read_json(shapes.labeled)
    coco["categories"] = [{"id": 0, "name": "new"}, *coco["categories"][:0:-1], {"id": 99, "name": "newer"}]
    options = {"labeled": write_json(tmp_path / "changed.json", coco), "images": shapes.root / "labeled"}
    result = train(unlabeled=(), init=trained.run, steps=1, settings={"optimizer.rate": 1e-9}, **options)
    before, after = (cucssod.evaluate(run, shapes.val, device="cpu").per_class for run in (trained.run, result.run))
    for name in ("triangle", "diamond", "star"):
        assert after[name].ap == pytest.approx(before[name].ap, abs=0.1) and before[name].ap > 0.2


def test_run_without_a_checkpoint_restarts_from_its_init(train, trained):
    def raise_error(status):
        raise KeyError

    with pytest.raises(KeyError):
        train("died", init=trained.run, watch=raise_error)
    assert_same_weights(
        load_checkpoint_weights(train("died", resume=True).run), load_checkpoint_weights(train(init=trained.run).run)
    )


@pytest.mark.parametrize(
    ("low", "high", "words"), [(0.01, 0.03, "helped"), (-0.03, -0.01, "did harm"), (-0.01, 0.03, "made no clear")]
)
def test_verdict_follows_the_interval(low, high, words, train, trained, shapes, monkeypatch):
    monkeypatch.setattr(DetectionTrainingJob, "compute_difference", lambda *_: Difference((low + high) / 2, low, high))
    result = train(val=shapes.val, init=trained.run, steps=2, baseline=True)
    assert result.baseline.verdict.startswith(f"The unlabelled images {words}")


def test_baseline_gets_equal_time_and_a_verdict(train, trained, shapes, tmp_path):
    with pytest.raises(cucssod.InputError, match="--val"):
        train(baseline=True)
    settings = {"pseudo.weight": 0, "log.tensorboard": True, "validation.keep": "final"}  # not the model of init twice
    options = {"val": shapes.val, "init": trained.run, "steps": 60, "baseline": True, "settings": settings}
    result = train(**options)
    control = RunDirectory(result.run / "baseline")
    assert read_json(control.summary)["method"] == "supervised"
    assert cucssod.config(config=control.config).budget.minutes == pytest.approx(result.seconds / 60)
    comparison = cucssod.compare([result.run, control.path], shapes.val, device="cpu", precision="fp32")
    run_map, baseline_map = (run.map for run in comparison.runs.values())
    baseline = result.baseline
    assert (baseline.map, baseline.difference) == pytest.approx((baseline_map, run_map - baseline_map))
    assert baseline.low < baseline.difference < baseline.high
    assert baseline.verdict in RunDirectory(result.run).report.read_text(encoding="utf-8")
    assert train(resume=True, **options).baseline == baseline

    events = EventAccumulator(str(result.run / "tensorboard")).Reload().Tensors("loss/class")
    assert [event.step for event in events] == [
        r["step"] for r in RunDirectory(result.run).read_metrics() if "rate" in r
    ]


def test_unlabeled_truth_is_logged_and_never_trained_on(train, trained, shapes):
    options = {"init": trained.run, "steps": 6, "settings": {"optimizer.rate": 1e-5, "teacher.burn_in": 0}}
    audited, plain = train("audited", unlabeled_truth=shapes.root / "pool.json", **options), train(**options)
    assert_same_weights(load_checkpoint_weights(audited.run), load_checkpoint_weights(plain.run))
    row = RunDirectory(audited.run).read_metrics()[-1]
    labels = sum(row[f"audit/{kind}"] for kind in ("correct", "wrong_class", "poor_box", "background"))
    assert labels == pytest.approx(row["pseudo/cuc"])
    assert row["audit/precision"] == pytest.approx(row["audit/correct"] / labels) and row["audit/recall"] > 0.3


@pytest.mark.parametrize(
    ("method", "table"),
    [("stac", "self_training"), ("unbiased-teacher", "unbiased"), ("instant-teaching", "instant")],
)
def test_baselines_log_the_quality_of_their_labels_too(method, table, train, trained, shapes):
    settings = {"optimizer.rate": 1e-5, f"{table}.score": 0.5}
    run = train(method=method, init=trained.run, steps=6, settings=settings, unlabeled_truth=shapes.root / "pool.json")
    row = RunDirectory(run.run).read_metrics()[-1]
    assert row["audit/precision"] > 0.6 and row["audit/recall"] > 0.3


def test_run_that_is_too_short_for_its_burn_in_still_ends_validated(train, shapes):
    result = train(steps=2, val=shapes.val, settings={"teacher.burn_in": 0.9, "validation.keep": "final"})
    assert (result.kept_role, result.kept_step) == ("teacher", 2) and result.map is not None


def test_harmful_unlabeled_stage_saves_the_earlier_model_and_warns(train, trained, shapes):
    class Harmful(SoftTeacherCUC):
        def compute_losses(self, batch):
            for model in (self.student, self.teacher):
                model.roi_head.classifier.weight.data.zero_()
            return super().compute_losses(batch)

    result = train(method=Harmful, init=trained.run, val=shapes.val, settings={"optimizer.rate": 1e-9})
    # The burn-in changes only the batch norm statistics, so its model and the initial one score almost the same.
    scores = {row["step"]: row.get("val/student/map") for row in RunDirectory(result.run).read_metrics()}
    expected_step = 4 if scores[4] >= scores[0] else 0
    assert (result.kept_role, result.kept_step) == ("student", expected_step)
    assert ("did not help" if expected_step else "did not improve") in result.warnings[-1]


def test_two_processes_write_the_same_pseudo_labels(trained, shapes, tmp_path):
    pools = shapes.root  # more images than one batch holds
    options = ["pseudolabel", trained.run, pools, "--device", "cpu", "--precision", "fp32", "--out", "shared.json"]
    subprocess.run([*TORCHRUN, "-m", "cucssod", *options], cwd=tmp_path, capture_output=True, check=True)
    alone = cucssod.pseudolabel(trained.run, pools, out=tmp_path / "alone.json", device="cpu", precision="fp32")
    shared, expected = (
        [[box["image_id"], *box["bbox"], box["uncertainty"]] for box in read_json(path)["annotations"]]
        for path in (tmp_path / "shared.json", alone.out)
    )
    assert len(expected) > 20
    np.testing.assert_allclose(shared, expected, rtol=1e-2, atol=1e-5)


def test_pseudo_labeled_images_are_never_held_out(train, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(holdout, "MIN_IMAGES_TO_HOLD_OUT", 40)
    pool = read_json(shapes.root / "pool.json")
    pseudo = write_json(
        tmp_path / "pseudo.json", pool | {"annotations": [b | {"score": 0.9} for b in pool["annotations"]]}
    )
    labeled, _, val = read_holdout_datasets([pseudo, shapes.labeled], 0.5, [shapes.pool])
    assert (len(labeled), len(val)) == (24 + 20, 20) and np.isnan(val.boxes.score).all()


def test_run_resumes_after_an_unlabeled_image_is_removed(train, shapes, tmp_path, caplog):
    pool = shutil.copytree(shapes.pool, tmp_path / "pool")
    with pytest.raises(cucssod.Interrupted):
        train(unlabeled=pool, watch=stop_after(6))
    (pool / "0001.jpg").unlink()
    assert train(unlabeled=pool, resume=True).resumed_from_step == 6
    assert "23 images, and had 24" in caplog.text


def test_burn_in_model_is_stored_with_the_supervised_thresholds(train, tmp_path):
    with pytest.raises(cucssod.Interrupted):
        train(settings={"pseudo.class_share": 0.7}, watch=stop_after(3))
    assert load_detector(tmp_path / "run" / "model.safetensors")[1].rule.min_scores == [0.7] * 4
