"""Settings of the training loop."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from cucssod.settings import ConfigModel, Fraction


class BudgetSettings(ConfigModel):
    steps: NonNegativeInt | Literal["auto"] = 180_000
    """The length of the run in steps, or 0 to use budget.minutes. "auto" computes it from the image counts."""
    minutes: NonNegativeFloat = 0
    """The wall time of the whole command in minutes, or 0 to use budget.steps."""
    auto_base_steps: PositiveInt = 1000
    """With "auto", the length is this number of steps plus the two terms below. Tiles count as images."""
    auto_steps_per_labeled_image: NonNegativeFloat = 5
    """With "auto", the steps added for each labelled image."""
    auto_steps_per_unlabeled_image: NonNegativeFloat = 0.25
    """With "auto", the steps added for each unlabelled image."""
    auto_max_steps: PositiveInt = 6000
    """With "auto", the maximum number of steps."""

    @model_validator(mode="after")
    def _check_exactly_one_budget(self) -> Self:
        if bool(self.steps) == bool(self.minutes):
            raise ValueError("give a run either --steps or --minutes, with a value above 0.")
        return self

    @property
    def step_count(self) -> int:
        """Return the length in steps, or 0 for a timed run. "auto" must already be resolved."""
        assert self.steps != "auto"
        return self.steps

    def compute_auto_steps(self, labeled_count: int, unlabeled_count: int) -> int:
        """Return the length that "auto" gives to a dataset with these image counts."""
        steps = self.auto_base_steps + self.auto_steps_per_labeled_image * labeled_count
        return min(round(steps + self.auto_steps_per_unlabeled_image * unlabeled_count), self.auto_max_steps)


class OptimizerSettings(ConfigModel):
    name: Literal["sgd", "adamw", "muon"] = "sgd"
    """The optimiser. "muon" uses Muon for the heads' wide layers and AdamW for all other parameters. Each stage
    starts with a new optimiser and learning rate schedule."""
    momentum: float = Field(0.9, gt=0, lt=1)
    """The momentum of SGD, or beta1 of AdamW."""
    rate: PositiveFloat = 0.001
    """The peak learning rate."""
    backbone_rate: PositiveFloat = 1
    """The backbone's learning rate, as a multiple of the peak learning rate."""
    weight_decay: NonNegativeFloat = 1e-4
    """The weight decay, which applies to every parameter."""
    max_gradient_norm: NonNegativeFloat = 0
    """The maximum L2 norm of all gradients together, or 0 for no gradient clipping."""
    warmup: Fraction = 500 / 180_000
    """The fraction of each stage over which the learning rate warms up linearly."""
    decay: Literal["steps", "cosine", "poly", "constant"] = "steps"
    """The learning rate schedule. "steps" divides the learning rate by 10 at 2/3 and at 8/9 of a stage. "poly" has
    the power 0.9."""


class ValidationSettings(ConfigModel):
    hold_out: Annotated[float, Field(ge=0, le=0.5)] = 0
    """The fraction of the labelled images held out for validation, if there are at least 200 and no --val."""
    near_duplicates: bool = True
    """Exclude near-duplicates of validation images from training. If false, only copies of their files are excluded,
    which suits a fixed camera whose objects are too small to distinguish its images."""
    times: PositiveInt = 10
    """The number of evenly spaced validations in a run. Each stage also ends with one."""
    keep: Literal["best", "final"] = "final"
    """The weights that are saved to model.safetensors. Without validation data, they are always the final ones."""


class LogSettings(ConfigModel):
    every: PositiveInt = 50
    """The number of steps between two rows of metrics.jsonl."""
    checkpoint_seconds: PositiveFloat = 60
    """The interval between checkpoints in seconds."""
    tensorboard: bool = False
    """Also write the metrics to the run's tensorboard/ directory. This needs the package extra "tensorboard"."""


class EngineSettings(ConfigModel):
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """The seed of all random number generators."""
    budget: BudgetSettings = BudgetSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    validation: ValidationSettings = ValidationSettings()
    log: LogSettings = LogSettings()
