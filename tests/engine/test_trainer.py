"""Tests of the trainer and the budget scheduler on dummy methods."""

import copy
import logging
from itertools import count

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from cucssod.data.locate import locate_images
from cucssod.data.read import read_unlabeled
from cucssod.engine.device import open_device_context
from cucssod.engine.optimizer import OptimizerWrapper, compute_learning_rate
from cucssod.engine.run_directory import RunDirectory
from cucssod.engine.scheduler import MAX_GALLERY_SECONDS, BudgetScheduler
from cucssod.engine.settings import EngineSettings, OptimizerSettings
from cucssod.engine.stage import Losses, Stage, Update
from cucssod.engine.state import TrainerState
from cucssod.engine.trainer import Trainer, TrainerCallbacks
from cucssod.errors import RunError
from cucssod.loading.loader import DataSource
from cucssod.loading.settings import ViewSettings
from cucssod.loading.transforms import Augmenter


class FakeClock:
    """Replaces the time module. Time advances only in the functions that `add_duration` returns."""

    now = 0.0

    def monotonic(self):
        return self.now

    def add_duration(self, seconds, function):
        def wrapper(_):
            self.now += seconds
            return function()

        return wrapper


@pytest.fixture
def run_trainer(shapes, tmp_path, fake_clock):
    streams = {"images": DataSource(locate_images(read_unlabeled(shapes.pool)), 1, {"weak": Augmenter.make_weak_view})}

    def run_trainer(method, stages, evaluate_model=None, min_steps=0, **settings):
        saved_steps = []
        callbacks = TrainerCallbacks(
            "map", 10 * bool(evaluate_model), evaluate_model, lambda path, model, role, step: saved_steps.append(step)
        )
        stages = [
            Stage(name, fraction, streams, updates, ["a"], min_steps=min_steps) for name, fraction, updates in stages
        ]
        with open_device_context("cpu", "fp32") as hardware:
            directory = RunDirectory(tmp_path)
            trainer = Trainer(
                method, stages, callbacks, EngineSettings(**settings), ViewSettings(size=32), hardware, directory
            )
            return trainer.run(start_time=fake_clock.now), saved_steps

    return run_trainer


def build_dummy_model():
    return nn.ModuleDict({"a": nn.Linear(1, 1), "b": nn.Linear(1, 1)})


def build_regression_update(model, target):
    return Update(model, lambda batch: Losses({"error": (model.bias - target).square().sum()}))


def test_best_model_is_saved_instead_of_last(run_trainer):
    method, scores = build_dummy_model(), iter([0.20, 0.30, 0.25])
    state, saved_steps = run_trainer(
        method,
        [("only", 1, [build_regression_update(method.a, 1)])],
        lambda model: {"map": next(scores)},
        budget={"steps": 9},
        validation={"times": 3, "keep": "best"},
    )
    assert state.kept == {"step": 6, "role": "a", "map": 0.30}
    assert saved_steps == [3, 6]


def test_stages_split_the_steps_and_each_update_changes_only_its_model(run_trainer):
    method, calls = build_dummy_model(), []

    def build_signed_update(name, sign):
        def compute_losses(batch):
            calls.append(name)
            return Losses({name: sign * (method.a.bias + method.b.bias).sum()})

        return Update(method[name], compute_losses)

    a, b = method.a.bias.item(), method.b.bias.item()
    stages = [
        ("warm", 3, [build_signed_update("a", 1)]),
        ("none", 0, [build_signed_update("b", 1)]),
        ("game", 7, [build_signed_update("a", 1), build_signed_update("b", -1)]),
    ]
    run_trainer(method, stages, budget={"steps": 10}, optimizer={"rate": 0.1})
    assert "".join(calls) == "aaa" + "ab" * 7
    assert method.a.bias < a - 0.1 and method.b.bias > b + 0.1


def test_nan_loss_stops_run_and_preserves_checkpoint(run_trainer, tmp_path):
    method, steps = build_dummy_model(), count(1)
    update = Update(
        method.a, lambda batch: Losses({"unstable": method.a.bias.sum() * (torch.nan if next(steps) > 6 else 1)})
    )
    with pytest.raises(RunError, match="unstable became nan at step 7"):
        run_trainer(method, [("first", 1, [update]), ("second", 1, [update])], budget={"steps": 10})
    state = RunDirectory(tmp_path).load_state()
    assert state["position"]["step"] == 5 and state["method"]["a.bias"].isfinite()


@pytest.fixture
def fake_clock(monkeypatch):
    clock = FakeClock()
    monkeypatch.setattr("cucssod.engine.scheduler.time", clock)
    monkeypatch.setattr("cucssod.engine.trainer.time", clock)
    return clock


@pytest.mark.parametrize(
    ("min_steps", "first_stage_steps", "total_steps"), [(100, 244, 975), (400, 400, 975), (600, 975, 975)]
)
def test_timed_run_extends_first_stage_or_drops_later_stages(
    run_trainer, fake_clock, min_steps, first_stage_steps, total_steps
):
    method = build_dummy_model()
    update = Update(method.a, fake_clock.add_duration(0.1, lambda: Losses({"x": method.a.bias.sum()})))
    stages, budget = [("first", 1, [update]), ("second", 3, [update])], {"steps": 0, "minutes": 100 / 60}
    state, _ = run_trainer(method, stages, fake_clock.add_duration(0, lambda: {"map": 0}), min_steps, budget=budget)
    assert (state.first_stage_steps, state.step) == pytest.approx((first_stage_steps, total_steps), rel=0.05)
    assert state.validations[-1]["step"] == state.step


@pytest.mark.parametrize(("min_steps", "first_stage_steps"), [(4, 10), (16, 16), (21, 40)])
def test_step_budget_extends_first_stage_or_drops_later_stages(run_trainer, min_steps, first_stage_steps):
    method = build_dummy_model()
    stages = [
        ("first", 1, [build_regression_update(method.a, 1)]),
        ("second", 3, [build_regression_update(method.a, 1)]),
    ]
    state, _ = run_trainer(method, stages, min_steps=min_steps, budget={"steps": 40})
    assert (state.first_stage_steps, state.step) == (first_stage_steps, 40)


def test_the_expected_time_is_logged_once_after_the_first_steps(run_trainer, fake_clock, caplog):
    caplog.set_level(logging.INFO)
    method = build_dummy_model()
    update = Update(method.a, fake_clock.add_duration(2, lambda: Losses({"x": method.a.bias.sum()})))
    run_trainer(method, [("first", 1, [update]), ("second", 1, [update])], budget={"steps": 80})
    assert [message.split(" more")[0] for message in caplog.messages] == ["Expected time: about 0:02:00"]


def test_slow_first_steps_do_not_drop_later_stages(run_trainer, fake_clock):
    method, steps = build_dummy_model(), count()
    cold, warm = (
        fake_clock.add_duration(seconds, lambda: Losses({"x": method.a.bias.sum()})) for seconds in (0.4, 0.1)
    )
    update = Update(method.a, lambda batch: (cold if next(steps) < 25 else warm)(batch))
    stages = [("first", 4, [update]), ("second", 6, [update])]
    state, _ = run_trainer(method, stages, min_steps=370, budget={"steps": 0, "minutes": 100 / 60})
    assert (state.first_stage_steps, state.step) == pytest.approx((370, 900), rel=0.03)


@pytest.mark.parametrize(("validation_seconds", "validation_count"), [(1, 6), (12, 3)])
def test_timed_run_ends_just_before_its_time_limit(run_trainer, fake_clock, validation_seconds, validation_count):
    method = build_dummy_model()
    fast, slow = (
        Update(method.a, fake_clock.add_duration(s, lambda: Losses({"x": method.a.bias.sum()}))) for s in (0.1, 0.5)
    )
    stages = [("fast", 0.3, [fast]), ("slow", 0.7, [slow])]
    evaluate_model = fake_clock.add_duration(validation_seconds, lambda: {"map": 0})
    state, _ = run_trainer(method, stages, evaluate_model, budget={"steps": 0, "minutes": 2}, validation={"times": 5})
    assert 114 < fake_clock.now + min(validation_seconds, MAX_GALLERY_SECONDS) < 120 - 2
    assert len(state.validations) == validation_count
    assert {state.first_stage_steps, state.step} <= {result["step"] for result in state.validations}


def test_labelling_leaves_most_of_the_remaining_time_for_training(fake_clock):
    settings, stages = EngineSettings(budget={"steps": 0, "minutes": 10}), [Stage("only", 1, {}, [], [])]
    scheduler = BudgetScheduler(settings, stages, TrainerState(), start_time=0)
    assert scheduler.compute_deadline(0.25) == 150
    fake_clock.now = 540
    assert scheduler.compute_deadline(0.25) == 560


def test_default_learning_rate_schedule_matches_paper():
    rates = [
        compute_learning_rate(OptimizerSettings(), step / 180_000) for step in (0, 250, 500, 119_999, 120_000, 160_000)
    ]
    assert rates == pytest.approx([1e-6, 5.005e-4, 1e-3, 1e-3, 1e-4, 1e-5])


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_fused_updates_of_channels_last_weights_equal_plain_ones(name):
    plain = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 2, 3))
    actual, inputs = copy.deepcopy(plain).to(memory_format=torch.channels_last), torch.randn(2, 3, 8, 8)
    groups = [{"params": plain[0].parameters(), "lr": 0.0025}, {"params": plain[1].parameters(), "lr": 0.01}]
    options = {"momentum": 0.9} if name == "sgd" else {}
    optimizer = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[name](groups, weight_decay=0.1, **options)
    update = Update(actual, lambda batch: Losses({"x": actual(inputs).square().mean()}), backbone=actual[0])
    with open_device_context("cpu", "fp32") as hardware:
        wrapper = OptimizerWrapper(update, OptimizerSettings(name=name, backbone_rate=0.25, weight_decay=0.1), hardware)
        for _ in range(3):
            wrapper.step({}, 0.01)
            optimizer.zero_grad()
            plain(inputs).square().mean().backward()
            optimizer.step()
    assert_close(actual.state_dict(), plain.state_dict())
