"""Scheduling of a run's budget, in steps or wall time, as progress from 0 to 1."""

import math
import statistics
import time
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from cucssod.engine.settings import EngineSettings
from cucssod.engine.stage import LabelStage, Stage
from cucssod.engine.state import TrainerState
from cucssod.loading.loader import DataSource

SHUTDOWN_SECONDS = 2.5  # reserved for writing the report and exiting
MAX_GALLERY_SECONDS = 5  # reserved for the report, which decodes a few validation images again
MAX_LABELING_FRACTION = 1 / 3  # of the remaining time, so that time remains to train on the pseudo-labels
MAX_VALIDATION_FRACTION = 0.15  # of a timed run, for the validations before the last
MAX_FIRST_STAGE_FRACTION = 0.5  # of the run; beyond it, the later stages are too short to offset their cost
STEP_HISTORY_LENGTH = 1000  # step durations stored in the trainer state
STEP_TIME_WINDOW = 20  # steps needed to estimate the step duration
INFERENCE_COST = 0.35  # of one image, relative to training on one image


class StepSchedule(NamedTuple):
    """The scheduler's result for a completed step."""

    progress: float
    first_stage_fraction: float  # 0 if the planned fraction applies; 1 drops the later stages
    is_validation_due: bool


class BudgetScheduler:
    """Computes stage boundaries, validation points, the extension of the first stage and the remaining time.

    Everything that a resume needs is in `state`, which the scheduler shares with the trainer.
    """

    def __init__(
        self,
        settings: EngineSettings,
        stages: Sequence[Stage | LabelStage],
        state: TrainerState,
        start_time: float,
        validation_image_count: int = 0,
    ) -> None:
        """`start_time` is the value of time.monotonic() when the command started."""
        self.budget, self.state = settings.budget, state
        self.checkpoint_seconds = 0.0  # the duration of the latest checkpoint
        self._planned_stages, self._validation_count = stages, settings.validation.times
        self._validation_image_count, self._time_origin = validation_image_count, start_time - state.seconds
        self._validation_seconds, self._is_validation_measured = 0.0, False
        self._seconds_per_image = 0.0
        self._build_schedule()

    def get_elapsed_seconds(self) -> float:
        """Return the run's elapsed wall time, including the time before a resume."""
        return time.monotonic() - self._time_origin

    def get_stage_progress(self) -> float:
        """Return the completed fraction of the current training stage."""
        start, end = self.boundaries[self.state.stage : self.state.stage + 2]
        return min(1, (self.state.progress - start) / (end - start))

    def compute_deadline(self, time_fraction: float) -> float:
        """Return the elapsed time at which a label stage must end if it starts now and may take `time_fraction`."""
        total, now = 60 * self.budget.minutes, self.get_elapsed_seconds()
        return now + min(time_fraction * total, MAX_LABELING_FRACTION * (total - now)) if total else math.inf

    def extend_first_stage(self) -> None:
        """Extend a new run's first stage to its `min_steps`. A timed run does this in `schedule_step` instead."""
        stage = self._planned_stages[0]
        if self.budget.steps and isinstance(stage, Stage) and stage.min_steps:
            fraction = self._limit_first_stage_fraction(stage, stage.min_steps / self.budget.step_count)
            self.set_progress(self.state.progress, fraction)

    def schedule_step(self, stage: Stage, step_seconds: float, step_cost: float) -> StepSchedule:
        """Record a completed step, and return its schedule. All ranks must pass rank 0's to `set_progress`."""
        state = self.state
        state.step_seconds = [*state.step_seconds[1 - STEP_HISTORY_LENGTH :], step_seconds]
        self._seconds_per_image = statistics.median(state.step_seconds[-STEP_TIME_WINDOW:]) / step_cost
        if stage.models and not self._is_validation_measured:
            inference_count = self._validation_image_count * len(self.last_stage.models)
            self._validation_seconds = INFERENCE_COST * self._seconds_per_image * inference_count
        # The validation after the burn-in is never skipped: it shows whether the unlabeled images lower the score.
        points = self._validation_points if self._has_time_for_validations() else {self.boundaries[1], 1}
        pending_points = [point for point in points if point > state.progress]
        progress = self._compute_progress(step_seconds, len(pending_points))
        fraction = self._estimate_first_stage_fraction(stage, progress, step_seconds)
        is_finished = progress >= 1 and (stage is self.last_stage or fraction == 1)
        is_due = is_finished or any(point <= progress < 1 for point in pending_points)
        return StepSchedule(progress, fraction, is_due and self._validation_image_count > 0 and bool(stage.models))

    def set_progress(self, progress: float, first_stage_fraction: float) -> None:
        """Store `progress`, and rebuild the schedule if `first_stage_fraction` has changed."""
        self.state.progress = progress
        if first_stage_fraction != self.state.first_share:
            self.state.first_share = first_stage_fraction
            self._build_schedule()

    def record_validation(self, stage: Stage, seconds: float) -> None:
        """Record the duration of a validation in `stage`, scaled to the last stage's number of models."""
        self._validation_seconds = seconds / len(stage.models) * len(self.last_stage.models)
        self._is_validation_measured = True

    def estimate_remaining_seconds(self, stage_progress: float) -> float:
        """Return the run's remaining time. `stage_progress` is the completed fraction of the current stage."""
        if self.budget.minutes:
            return max(0, 60 * self.budget.minutes - self.get_elapsed_seconds())
        costs = self._stage_costs[self.state.stage :]
        validation_count = sum(point > self.state.progress for point in self._validation_points)
        training_seconds = self._seconds_per_image * (sum(costs) - stage_progress * sum(costs[:1]))
        return training_seconds + validation_count * self._validation_seconds

    def _build_schedule(self) -> None:
        """Compute the stages to run, their boundaries and costs, and the validation points."""
        first_fraction, count = self.state.first_share, self._validation_count
        self.stages = self._planned_stages[:1] if first_fraction == 1 else self._planned_stages
        *_, self.last_stage = (stage for stage in self.stages if isinstance(stage, Stage))
        fractions = _get_budget_fractions(self.stages)
        if 0 < first_fraction < 1:
            fractions[0] = sum(fractions[1:]) * first_fraction / (1 - first_fraction)
        ends = list(accumulate(fractions, initial=0.0))
        self.boundaries = [self._round_to_step(end / ends[-1]) for end in ends]
        self._validation_points = {self._round_to_step(k / count) for k in range(1, count + 1)} | set(self.boundaries)
        step_counts = [(end - start) * self.budget.step_count for start, end in pairwise(self.boundaries)]
        self._stage_costs = _estimate_stage_costs(self.stages, step_counts)

    def _round_to_step(self, progress: float) -> float:
        """Round `progress` to a whole step, unless the run is timed. Below 1, at least one step remains."""
        step_count = self.budget.step_count
        return min(round(progress * step_count), step_count - (progress < 1)) / step_count if step_count else progress

    def _has_time_for_validations(self) -> bool:
        seconds = (len(self._validation_points) - 2) * self._validation_seconds  # excluding progress 0 and 1
        return bool(self.budget.steps) or seconds <= MAX_VALIDATION_FRACTION * 60 * self.budget.minutes

    def _compute_progress(self, step_seconds: float, pending_validation_count: int) -> float:
        """Return the progress after a step. A timed run spreads the remainder over the remaining training time."""
        if self.budget.steps:
            return self.state.step / self.budget.step_count
        total, progress = 60 * self.budget.minutes, self.state.progress
        reserved = pending_validation_count * (1.1 * self._validation_seconds + self.checkpoint_seconds)
        reserved += min(self._validation_seconds, MAX_GALLERY_SECONDS)
        available = total - min(reserved, total / 2) - SHUTDOWN_SECONDS - self.get_elapsed_seconds()
        if available < step_seconds:
            return 1.0
        return progress + (1 - progress) * step_seconds / (step_seconds + available)

    def _get_planned_fraction(self, stage: Stage) -> float:
        return stage.budget_fraction / sum(_get_budget_fractions(self._planned_stages))

    def _limit_first_stage_fraction(self, stage: Stage, required: float) -> float:
        """Return the budget fraction for a first `stage` that needs `required`. 1 drops the later stages."""
        planned = self._get_planned_fraction(stage)
        return 1 if required > max(MAX_FIRST_STAGE_FRACTION, planned) else max(required, planned)

    def _estimate_first_stage_fraction(self, stage: Stage, progress: float, step_seconds: float) -> float:
        """Return the fraction of a timed run that `stage.min_steps` needs, or 0 while the step duration is unknown.

        The latest step took `step_seconds` and reached `progress`. The first steps fill caches and may be far slower
        than the others, so the estimate is final only after half of the planned fraction.
        """
        state, planned = self.state, self._get_planned_fraction(stage)
        is_known = state.step >= STEP_TIME_WINDOW or progress >= planned / 2
        is_final = state.first_share and state.progress >= planned / 2
        if is_final or not (is_known and stage.min_steps and self.budget.minutes):
            return state.first_share
        median_seconds = statistics.median(state.step_seconds[len(state.step_seconds) // 2 :])
        progress_per_step = median_seconds * (progress - state.progress) / step_seconds
        return self._limit_first_stage_fraction(stage, progress + (stage.min_steps - state.step) * progress_per_step)


def compute_step_cost(streams: Mapping[str, DataSource]) -> float:
    """Return the cost of one step in training images. A weak view is used only for inference."""
    return sum(
        stream.count * (INFERENCE_COST if view == "weak" else 1)
        for stream in streams.values()
        for view in (*stream.views, *stream.derived)
    )


def _get_budget_fractions(stages: Sequence[Stage | LabelStage]) -> list[float]:
    return [stage.budget_fraction if isinstance(stage, Stage) else 0 for stage in stages]


def _estimate_stage_costs(stages: Sequence[Stage | LabelStage], step_counts: Sequence[float]) -> list[float]:
    """Return the cost of each stage in training images. `step_counts` has the length of each stage."""
    costs, first_step_cost = [], 0.0
    for stage, step_count in zip(stages, step_counts, strict=True):
        if isinstance(stage, LabelStage):
            costs.append(len(stage.image_indices) * stage.forward_passes * INFERENCE_COST)
            continue
        # Streams of stored labels do not exist yet. They add about as many unlabeled images as there are labeled.
        step_cost = 2 * first_step_cost if callable(stage.streams) else compute_step_cost(stage.streams)
        first_step_cost = first_step_cost or step_cost
        costs.append(step_count * step_cost)
    return costs
