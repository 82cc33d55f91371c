"""Training one method on validated data. A subclass of `TrainingJob` supplies the task-specific steps."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import itemgetter
from pathlib import Path
from typing import Any, ClassVar

from PIL import Image

from cucssod.data.dataset import Dataset
from cucssod.data.duplicates import Signatures
from cucssod.engine.device import DeviceContext
from cucssod.engine.run_directory import RunDirectory
from cucssod.engine.scheduler import MAX_FIRST_STAGE_FRACTION
from cucssod.engine.stage import Stage
from cucssod.engine.state import Status, TrainerState
from cucssod.engine.trainer import Trainer, TrainerCallbacks
from cucssod.files import PathLike, open_atomic
from cucssod.loading.settings import ViewSettings
from cucssod.methods.base import Method, TrainingData
from cucssod.methods.pseudo_label_metrics import PseudoLabelEvaluator, compute_audit_precision_recall
from cucssod.metrics.bootstrap import Difference
from cucssod.metrics.names import MAIN_METRIC
from cucssod.report.tensorboard import open_tensorboard_log
from cucssod.runs.holdout import RunDatasets
from cucssod.runs.run_record import TrainResult, describe_run, read_initial_weights, read_step_count, summarize_run
from cucssod.runs.training_record import RECORD_NAME, encode_digests, write_training_record

log = logging.getLogger(__name__)
WARNING_INTERVAL_STEPS = 100


@dataclass(frozen=True)
class TrainingSetup:
    """The method and the inputs that a task builds for the trainer."""

    learner: Method
    data: TrainingData
    loading: ViewSettings
    validation_images: int
    remarks: str  # sentences for the log, on the settings that were derived from the data


@dataclass
class TrainingJob[Predictions](ABC):
    """One training run. `Predictions` is the type of a model's output on the validation images."""

    baseline_method: ClassVar[type[Method]]  # the task's supervised method

    method: type[Method]
    settings: Any
    directory: RunDirectory
    datasets: RunDatasets
    inherited: Signatures  # of the training images of the --init model
    audit: PseudoLabelEvaluator | None
    hardware: DeviceContext
    weights: PathLike | None
    init: PathLike | None
    watch: Callable[[Status], None] | None
    _best: tuple[float, Predictions] | None = field(default=None, init=False)  # with its score

    @abstractmethod
    def prepare_training(self, *, resuming: bool) -> TrainingSetup:
        """Resolve the data-dependent settings and build the method. If `resuming`, no weights are loaded."""

    @abstractmethod
    def evaluate_model(self, model: Any, settings: Any, val: Dataset) -> tuple[dict[str, float], Predictions]:
        """Return the metrics and predictions of `model` on `val`. `settings` are a run's or a model file's."""

    @abstractmethod
    def save_model_file(self, learner: Any, path: Path, model: Any, role: str, step: int) -> None:
        """Write `model` and its metadata to `path`."""

    def finalize_model_file(self, learner: Any) -> None:  # noqa: B027
        """Add to the model file any module that was trained after it was saved."""

    @abstractmethod
    def load_model_file(self, path: Path) -> tuple[Any, Any]:
        """Return the model in `path` and its metadata."""

    @abstractmethod
    def describe_predictions(self, val: Dataset, predictions: Predictions) -> object:
        """Return the evaluation section of the run's report."""

    @abstractmethod
    def compute_difference(self, val: Dataset, first: Predictions, second: Predictions) -> Difference:
        """Return the score of `first` minus that of `second`, with a bootstrap interval."""

    @property
    def labeled(self) -> Dataset:
        return self.datasets.labeled

    @property
    def unlabeled(self) -> Dataset | None:
        return self.datasets.unlabeled

    @property
    def val(self) -> Dataset | None:
        return self.datasets.val

    @cached_property
    def training_digests(self) -> str:
        return encode_digests(self.inherited + self.datasets.signatures)

    @property
    def data(self) -> dict[str, Dataset | None]:
        return {"labeled": self.labeled, "unlabeled": self.unlabeled, "val": self.val}

    def run_training(self, started: float, exit_stack: ExitStack, recheck: Callable[[], object]) -> TrainResult:
        """Train to the end of the budget. `exit_stack` receives the directory's lock, and `recheck` then runs."""
        run, directory, hardware = self.settings, self.directory, self.hardware
        run_on_main = hardware.processes.run_on_main_process
        # All validation of the inputs precedes the first write.
        hardware.seed_generators(run.seed, "weights")
        resuming, read_start = run_on_main(directory.state.exists), partial(read_initial_weights, directory)
        if not (resuming or self.weights or self.init) and run_on_main(directory.contains_run):  # no checkpoint yet
            self.weights, self.init = itemgetter("weights", "init")(run_on_main(read_start))
        setup = self.prepare_training(resuming=resuming)
        if not resuming:
            setup.learner.check_start(trained=bool(self.init))
        learner, data = setup.learner.to(hardware.device), replace(setup.data, store=directory.labels)
        step_count = run.budget.steps
        if is_auto_length := step_count == "auto":
            # A resumed run keeps its length, although the unlabelled data may have changed.
            step_count = run_on_main(partial(read_step_count, directory)) if resuming else 0
            step_count = step_count or run.budget.compute_auto_steps(len(data.labeled), len(data.unlabeled or ()))
        budget = run.budget.model_copy(update={"steps": step_count})
        learner.settings = learner.settings.model_copy(update={"budget": budget})
        stages = list(learner.build_stages(data))

        def claim_directory() -> dict[str, Any] | None:
            exit_stack.enter_context(directory.hold_lock())
            recheck()  # another run may have used the directory since the first check
            if not directory.state.exists():
                describe_run(directory, self.settings, self.data, step_count, weights=self.weights, init=self.init)
            if not (directory.state.exists() and (directory.path / RECORD_NAME).exists()):
                write_training_record(directory.path, self.inherited, self.datasets.signatures)
            return directory.load_state()

        state = run_on_main(claim_directory)
        resumed_from = state["position"]["step"] if state else 0
        log.info(self._describe_plan(learner.settings, setup.remarks, resumed_from))
        validate, save = partial(self._validate_model, learner), partial(self.save_model_file, learner)
        callbacks = TrainerCallbacks(
            MAIN_METRIC[learner.task], setup.validation_images, validate, save, compute_audit_precision_recall
        )
        on_step = _build_watcher(learner, self.watch)
        has_init = bool(run_on_main(read_start)["init"])
        if isinstance(first := stages[0], Stage) and (has_init or is_auto_length):
            # The model of --init is already trained, and an automatic length must reach the later stages.
            min_steps = 0 if has_init else min(first.min_steps, int(MAX_FIRST_STAGE_FRACTION * step_count))
            stages[0] = replace(first, min_steps=min_steps)
        trainer = Trainer(learner, stages, callbacks, learner.settings, setup.loading, hardware, directory, on_step)
        trainer.is_pretrained = has_init
        if run.log.tensorboard and hardware.processes.is_main_process:
            trainer.on_metrics = exit_stack.enter_context(open_tensorboard_log(directory.path / "tensorboard"))
        position = trainer.run(started, state)

        def finish_run() -> TrainResult:
            self.finalize_model_file(learner)
            hardware.seed_generators(run.seed, "sheet")
            if (sample_grid := learner.render_sample_grid(data)) is not None:
                with open_atomic(directory.sample_grid) as file:
                    Image.fromarray(sample_grid).save(file, "png")
            return summarize_run(directory, learner, position, resumed_from, trainer.scheduler.get_elapsed_seconds())

        return run_on_main(finish_run)

    def describe_model(self, learner: Any, role: str, step: int) -> dict[str, Any]:
        """Return the metadata fields that every model file has."""
        run, rule = learner.settings, learner.build_pseudo_label_thresholds()
        fields = {"classes": self.labeled.classes, "model": run.model, "views": run.views, "rule": rule}
        return fields | {"method": run.method, "role": role, "step": step, "training_digests": self.training_digests}

    def get_best_predictions(self, result: TrainResult) -> Predictions | None:
        """Return the saved model's predictions on the validation data, or None without such data."""
        if self.val is None:
            return None
        if self._best and self._best[0] == result.score:
            return self._best[1]
        model, metadata = self.load_model_file(self.directory.model)
        return self.evaluate_model(model.to(self.hardware.device), metadata, self.val)[1]

    def describe_best_predictions(self, predictions: Predictions | None) -> object:
        return None if self.val is None or predictions is None else self.describe_predictions(self.val, predictions)

    def _validate_model(self, learner: Method, model: Any) -> dict[str, float]:
        assert self.val is not None
        scores, predictions = self.evaluate_model(model, learner.settings, self.val)
        if not self._best or scores[MAIN_METRIC[learner.task]] >= self._best[0]:
            self._best = (scores[MAIN_METRIC[learner.task]], predictions)
        return scores

    def _describe_plan(self, run: Any, remarks: str, resumed_from: int) -> str:
        length = f"{run.budget.steps} steps" if run.budget.steps else f"{run.budget.minutes:.3g} minutes"
        labeled, unlabeled, val = (len(dataset or ()) for dataset in self.data.values())
        pretrained = getattr(run.model, "transformers", None)
        network_name = (pretrained and pretrained.name) or run.model.backbone.name
        plan = (
            f"{run.method}, preset {run.preset}, {length} on {self.hardware.device} in {self.hardware.precision}: "
            f"{labeled} labelled, {unlabeled} unlabelled and {val} validation images. {network_name} at "
            f"size {run.views.size}; {run.optimizer.name} at rate {run.optimizer.rate:g}, {run.optimizer.decay} decay."
            f"{remarks}"
        )
        if teacher := getattr(run, "teacher", None):
            plan += (
                f" Burn-in takes {teacher.burn_in:.0%} of the run; the teacher then averages over up to "
                f"{teacher.memory:.0%} of the steps (momentum at most {teacher.momentum:g})."
            )
        return plan + (f" Resuming after step {resumed_from}." if resumed_from else "")


def _build_watcher(learner: Method, watch: Callable[[Status], None] | None) -> Callable[[Status, TrainerState], None]:
    """Return a callback that forwards the status to `watch`, and logs each of the method's warnings once."""
    logged_topics: set[str] = set()

    def on_step(status: Status, position: TrainerState) -> None:
        # The first step already shows whether the run is too short to get past burn-in.
        is_known_short = position.step == 1 and position.first_share == 1
        if is_known_short or (position.stage_step and position.stage_step % WARNING_INTERVAL_STEPS == 0):
            for topic, warning in learner.get_warnings(position).items():
                if topic not in logged_topics:
                    logged_topics.add(topic)
                    log.warning(warning)
        if watch:
            watch(status)

    return on_step
