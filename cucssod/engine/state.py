"""The trainer's checkpointed state, and the status that it reports after each step."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class TrainerState:
    """The field names are keys in state.pt."""

    stage: int = 0
    stage_step: int = 0
    step: int = 0
    progress: float = 0.0
    seconds: float = 0.0
    metrics_length: int = 0
    first_stage_steps: int = 0  # set when the first stage ends
    first_share: float = 0.0  # the first stage's fraction of the run, once it is extended to Stage.min_steps
    deadline: float = 0.0  # of the current label stage, in elapsed seconds
    step_seconds: list[float] = field(default_factory=list)  # durations of the latest stage's latest steps
    totals: dict[str, float] = field(default_factory=dict)  # per metric, the sum over steps of its mean over ranks
    peaks: dict[str, float] = field(default_factory=dict)  # per metric, the maximum
    validations: list[dict[str, Any]] = field(default_factory=list)  # step, role and scores
    kept: dict[str, Any] = field(default_factory=dict)  # the entry of the saved model; scores only if validated


@dataclass(frozen=True)
class Status:
    stage: str
    step: int
    progress: float
    seconds_left: float
    latest: dict[str, float]  # the last logged losses and metrics
    validations: list[dict[str, Any]]
    metric: str  # the key of the main score in `validations`
