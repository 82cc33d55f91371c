"""The training loop of all methods: steps, label stages, validation, logging and checkpoints."""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cucssod.engine.device import DeviceContext
from cucssod.engine.ema import update_teacher
from cucssod.engine.meter import Meter, build_divergence_error
from cucssod.engine.optimizer import OptimizerWrapper, compute_learning_rate
from cucssod.engine.run_directory import RunDirectory
from cucssod.engine.scheduler import STEP_TIME_WINDOW, BudgetScheduler, compute_step_cost
from cucssod.engine.settings import EngineSettings
from cucssod.engine.signals import StopSignalHandler
from cucssod.engine.stage import LabelStage, Stage
from cucssod.engine.state import Status, TrainerState
from cucssod.errors import Interrupted
from cucssod.loading.loader import Batch, TrainingBatches
from cucssod.loading.settings import ViewSettings

log = logging.getLogger(__name__)
IMAGES_PER_SHARD = 64  # of a label stage


@dataclass(frozen=True)
class TrainerCallbacks:
    """The task-specific functions with which the trainer evaluates and saves a model."""

    metric: str  # the name of the score that selects the best model
    validation_image_count: int
    evaluate_model: Callable[[Any], dict[str, float]]
    save_model: Callable[[Path, Any, str, int], None]  # path, model, role, step
    derive_metrics: Callable[[Mapping[str, float]], dict[str, float]] = lambda means: {}  # from the logged means


@dataclass
class Trainer:
    method: nn.Module  # its state dict contains all of the method's state that a resume needs
    stages: Sequence[Stage | LabelStage]  # the last one is a training stage
    callbacks: TrainerCallbacks
    settings: EngineSettings
    views: ViewSettings
    hardware: DeviceContext
    run_directory: RunDirectory
    on_status: Callable[[Status, TrainerState], None] = lambda status, state: None
    on_metrics: Callable[[int, dict[str, float]], None] = lambda step, metrics: None
    is_pretrained: bool = False  # if true, the initial model is validated at step 0 and may be selected

    def run(self, start_time: float, checkpoint: dict[str, Any] | None = None) -> TrainerState:
        """Train to the end of the budget, from `checkpoint` if given. The command started at `start_time`."""
        self.state = state = TrainerState(**checkpoint["position"]) if checkpoint else TrainerState()
        image_count, first_stage = self.callbacks.validation_image_count, self.stages[0]
        self.scheduler = scheduler = BudgetScheduler(self.settings, self.stages, state, start_time, image_count)
        self.processes = self.hardware.processes
        self.meter, self.latest_metrics = Meter(self.processes), dict[str, float]()
        self.last_checkpoint_time = scheduler.get_elapsed_seconds()
        self.time_estimate_step: int | None = state.step + STEP_TIME_WINDOW
        self.unreadable_paths: set[str] = set()
        if checkpoint:
            self.method.load_state_dict(checkpoint.pop("method"))
            self._save_selected_model()  # the process may have been killed between the checkpoint and the model file
        else:
            scheduler.extend_first_stage()
        if self.processes.is_main_process:
            self.run_directory.truncate_metrics(state.metrics_length)

        with StopSignalHandler() as self.signal_handler:
            if not checkpoint and self.is_pretrained and image_count and isinstance(first_stage, Stage):
                self._validate_models(first_stage)
                self._save_checkpoint(first_stage, [])
            while state.stage < len(scheduler.stages):
                if isinstance(stage := scheduler.stages[state.stage], LabelStage):
                    self._run_label_stage(stage)
                else:
                    self._run_training_stage(stage, checkpoint.pop("updaters", []) if checkpoint else [])
        return state

    def _run_label_stage(self, stage: LabelStage) -> None:
        """Predict and store the missing shards of `stage`, which are assigned to the ranks round-robin."""
        state, store, processes = self.state, self.run_directory.labels, self.processes
        state.deadline = state.deadline or self.scheduler.compute_deadline(stage.time_fraction)
        training_modules = [module for module in self.method.modules() if module.training]
        self.method.eval()
        image_count, signal_number = len(stage.image_indices), 0.0
        for first_shard in range(0, math.ceil(image_count / IMAGES_PER_SHARD), processes.count):
            shard_index = first_shard + processes.rank
            image_indices = stage.image_indices[shard_index * IMAGES_PER_SHARD :][:IMAGES_PER_SHARD].tolist()
            if image_indices and not store.get_shard_path(stage.name, shard_index).exists():
                self.hardware.seed_generators(self.settings.seed, state.stage, shard_index, "labels")
                with torch.no_grad(), self.hardware.autocast():
                    store.save_shard(stage.name, shard_index, stage.predict_shard(image_indices))
            flags = [self.scheduler.get_elapsed_seconds() > state.deadline, self.signal_handler.signal_number]
            is_past_deadline, signal_number = processes.all_reduce_max(flags)
            self._report_status(stage.name, min(1, (first_shard + processes.count) * IMAGES_PER_SHARD / image_count))
            if is_past_deadline or signal_number:
                break
        for module in training_modules:
            module.training = True
        if not signal_number:
            state.stage, state.deadline = state.stage + 1, 0
        self._save_checkpoint(self.scheduler.last_stage, [])
        self._raise_if_interrupted(int(signal_number))

    def _run_training_stage(self, stage: Stage, optimizer_states: list[dict[str, Any]]) -> None:
        state, scheduler, stage_index = self.state, self.scheduler, self.state.stage
        if scheduler.boundaries[stage_index] == scheduler.boundaries[stage_index + 1]:
            state.stage += 1
            return
        if state.stage_step == 0:
            self.hardware.seed_generators(self.settings.seed, stage_index, "begin")
            stage.on_start()
            state.step_seconds.clear()
        optimizers = [OptimizerWrapper(update, self.settings.optimizer, self.hardware) for update in stage.updates]
        for optimizer, optimizer_state in zip(optimizers, optimizer_states, strict=False):
            optimizer.load_state_dict(optimizer_state)
        optimizer_states.clear()
        seed_key, rank, world_size = (self.settings.seed, stage_index), self.processes.rank, self.processes.count
        streams = stage.streams() if callable(stage.streams) else stage.streams
        step_cost, device = compute_step_cost(streams), self.hardware.device
        loader = TrainingBatches(streams, self.views, device, seed_key, rank, world_size, self.unreadable_paths)

        previous_step_end = None
        with closing(loader.iter_from_step(state.stage_step)) as batches:
            while state.stage == stage_index:
                start_time = time.monotonic()
                self._run_step(stage, optimizers, next(batches), scheduler.get_stage_progress())
                # Waiting for the previous step measures the device's pace, and leaves it this step's kernels to run.
                step_end = torch.get_device_module(device).Event()
                step_end.record()
                (previous_step_end or step_end).synchronize()
                step_seconds, previous_step_end = time.monotonic() - start_time, step_end
                should_validate, is_save_due, signal_number = self._advance_schedule(stage, step_seconds, step_cost)
                is_stage_finished = state.progress >= scheduler.boundaries[stage_index + 1]
                should_save = is_stage_finished or should_validate or is_save_due or signal_number
                if should_save or state.step % self.settings.log.every == 0:
                    self._log_metrics(stage)
                if should_validate:
                    self._validate_models(stage)
                if is_stage_finished:
                    state.stage, state.stage_step, optimizers = stage_index + 1, 0, []
                    state.first_stage_steps = state.first_stage_steps if stage_index else state.step
                if should_save:
                    self._save_checkpoint(stage, optimizers)
                self._report_status(stage.name, 0 if is_stage_finished else scheduler.get_stage_progress())
                self._raise_if_interrupted(signal_number)

    def _run_step(self, stage: Stage, optimizers: list[OptimizerWrapper], batch: Batch, stage_progress: float) -> None:
        state = self.state
        self.hardware.seed_generators(self.settings.seed, state.stage, state.stage_step, self.processes.rank, "step")
        learning_rates = [compute_learning_rate(optimizer.settings, stage_progress) for optimizer in optimizers]
        losses = [optimizer.step(batch, lr) for optimizer, lr in zip(optimizers, learning_rates, strict=True)]
        self.meter.add_step(state.step + 1, losses)
        self.learning_rate = learning_rates[0]
        stage_length = state.stage_step / stage_progress if state.stage_step and stage_progress > 0 else math.inf
        state.step, state.stage_step = state.step + 1, state.stage_step + 1
        update_teacher(stage.get_ema_groups(state.stage_step, stage_length))

    def _advance_schedule(self, stage: Stage, step_seconds: float, step_cost: float) -> tuple[bool, bool, int]:
        """Apply rank 0's schedule. Return whether to validate, whether a checkpoint is due, and any rank's signal."""
        schedule = self.scheduler.schedule_step(stage, step_seconds, step_cost)
        checkpoint_age = self.scheduler.get_elapsed_seconds() - self.last_checkpoint_time
        is_save_due = checkpoint_age >= self.settings.log.checkpoint_seconds
        # The other ranks contribute zeros, so one reduction broadcasts these values and collects the signal.
        values = [*schedule, is_save_due] if self.processes.is_main_process else [0] * 4
        reduced = self.processes.all_reduce_max([*values, self.signal_handler.signal_number])
        progress, first_stage_fraction, validation_flag, save_flag, signal_number = reduced
        self.scheduler.set_progress(progress, first_stage_fraction)
        return bool(validation_flag), bool(save_flag), int(signal_number)

    def _raise_if_interrupted(self, signal_number: int) -> None:
        if signal_number:
            message = f"Stopped after step {self.state.step}. Add --resume to the same command to continue."
            raise Interrupted(signal_number, message)

    def _log_metrics(self, stage: Stage) -> None:
        state, series = self.state, self.meter.flush_values()
        for name, values in series.items():
            if not name.startswith("loss/"):
                state.totals[name] = state.totals.get(name, 0) + float(values.sum()) / self.processes.count
                state.peaks[name] = max(state.peaks.get(name, -math.inf), float(values.max()))
        self.latest_metrics = {name: float(values.mean()) for name, values in series.items()}
        self.latest_metrics |= self.callbacks.derive_metrics(self.latest_metrics)
        self._write_metrics(stage, {"rate": self.learning_rate, **self.latest_metrics})

    def _validate_models(self, stage: Stage) -> None:
        state, start_time, metric = self.state, time.monotonic(), self.callbacks.metric
        self._check_finite_weights()
        results: list[dict[str, Any]] = []
        for role in stage.models:
            model = self.method.get_submodule(role)
            was_training = model.training
            scores = self.callbacks.evaluate_model(model.eval())
            model.train(was_training)
            results.append({"step": state.step, "role": role, **scores})
            self._write_metrics(stage, {f"val/{role}/{name}": value for name, value in scores.items()})
        state.validations += results
        best = max(results, key=lambda result: result[metric])
        if self.settings.validation.keep == "final":
            state.kept = results[0]
        elif best[metric] >= state.kept.get(metric, -math.inf):
            state.kept = best
        self.scheduler.record_validation(stage, time.monotonic() - start_time)

    def _save_checkpoint(self, stage: Stage, optimizers: list[OptimizerWrapper]) -> None:
        state, start_time = self.state, time.monotonic()
        self._check_finite_weights()
        has_best_model = self.settings.validation.keep == "best" and self.callbacks.metric in state.kept
        if not has_best_model and state.kept.get("step") != state.step:
            state.kept = {"step": state.step, "role": (stage.models or self.scheduler.last_stage.models)[0]}
        if self.processes.is_main_process:
            state.seconds = self.scheduler.get_elapsed_seconds()
            state.metrics_length = self.run_directory.get_metrics_size()
            optimizer_states = [optimizer.state_dict() for optimizer in optimizers]
            checkpoint = {"position": asdict(state), "method": self.method.state_dict(), "updaters": optimizer_states}
            self.run_directory.save_state(checkpoint)
        self._save_selected_model()
        self.scheduler.checkpoint_seconds = time.monotonic() - start_time
        self.last_checkpoint_time = self.scheduler.get_elapsed_seconds()

    def _save_selected_model(self) -> None:
        """Write the model file if the selected model is from the current step."""
        role, step = self.state.kept["role"], self.state.kept["step"]
        if self.processes.is_main_process and step == self.state.step:
            self.callbacks.save_model(self.run_directory.model, self.method.get_submodule(role), role, step)

    def _check_finite_weights(self) -> None:
        """Raise RunError if a weight is not finite, which the latest update can cause despite a finite loss."""
        if not torch.stack([weight.detach().sum() for weight in self.method.parameters()]).isfinite().all():
            raise build_divergence_error(f"the weights are not finite after step {self.state.step}")

    def _write_metrics(self, stage: Stage, metrics: dict[str, float]) -> None:
        if self.processes.is_main_process:
            seconds = round(self.scheduler.get_elapsed_seconds(), 2)
            row = {"step": self.state.step, "stage": stage.name, "seconds": seconds}
            self.run_directory.append_metrics(row | metrics)
            self.on_metrics(self.state.step, metrics)

    def _report_status(self, stage_name: str, stage_progress: float) -> None:
        if not self.processes.is_main_process:
            return
        state, remaining_seconds = self.state, self.scheduler.estimate_remaining_seconds(stage_progress)
        if self.settings.budget.steps and state.step == self.time_estimate_step and state.progress < 1:
            self.time_estimate_step = None  # a label stage may report the same step again
            log.info(
                f"Expected time: about {timedelta(seconds=round(remaining_seconds))} more, for "
                f"{self.settings.budget.steps} steps in all. --minutes limits the time of a run."
            )
        metrics, metric = self.latest_metrics, self.callbacks.metric
        status = Status(stage_name, state.step, state.progress, remaining_seconds, metrics, state.validations, metric)
        self.on_status(status, state)
