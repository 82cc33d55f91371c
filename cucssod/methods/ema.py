"""A teacher that is the student's exponential moving average (EMA), as a whole or per module (EMAD)."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from cucssod.engine.ema import EmaGroup, TensorPairs, get_statistic_pairs, get_weight_pairs
from cucssod.engine.stage import Stage, Update
from cucssod.loading.loader import DataSource
from cucssod.methods.settings.base import EmadSettings, TeacherSettings
from cucssod.models.base import Detector
from cucssod.models.segmenter import Segmenter

EmaGroupSpecs = list[tuple[TensorPairs, float | None]]  # each with a fixed momentum, or None to follow the schedule


def create_frozen_copy[ModuleT: nn.Module](student: ModuleT) -> ModuleT:
    return copy.deepcopy(student).eval().requires_grad_(False)


def build_ema_groups(teacher: nn.Module, student: nn.Module, statistics_momentum: float | None) -> EmaGroupSpecs:
    """Return one EMA group for all weights and one for all batch-norm statistics."""
    return [(get_weight_pairs(teacher, student), None), (get_statistic_pairs(teacher, student), statistics_momentum)]


def build_emad_groups(
    teacher: Detector | Segmenter, student: Detector | Segmenter, emad: EmadSettings
) -> EmaGroupSpecs:
    """Return the EMA groups of EMAD, in which the head has a fixed momentum."""
    groups, teacher_groups = [], teacher.get_module_groups()
    for name, modules in student.get_module_groups().items():
        module_pair = (nn.ModuleList(teacher_groups[name]), nn.ModuleList(modules))
        momentum = emad.head_momentum if name == "head" else None
        groups += [
            (get_weight_pairs(*module_pair), momentum),
            (get_statistic_pairs(*module_pair), momentum if emad.batch_norm else 0),
        ]
    return groups


def build_teacher_student_stage(
    method: Any,
    streams: Mapping[str, DataSource] | Callable[[], Mapping[str, DataSource]],
    update: Update,
    groups: EmaGroupSpecs,
    get_momentum_limit: Callable[[float], float] = lambda progress: 1,
) -> Stage:
    """Return the stage after the burn-in of a `method` with a teacher.

    `get_momentum_limit` maps the stage's progress to an upper bound on the EMA momentum.
    """
    settings: TeacherSettings = method.settings.teacher

    def get_ema_groups(step: int, stage_length: float) -> list[EmaGroup]:
        # Initially, the teacher is the unweighted mean of the student's weights over the steps so far.
        short_run_limit = max(0, 1 - 1 / (settings.memory * stage_length))
        momentum = min(settings.momentum, step / (step + 1), short_run_limit, get_momentum_limit(step / stage_length))
        return [
            EmaGroup(pairs, momentum if fixed_momentum is None else fixed_momentum) for pairs, fixed_momentum in groups
        ]

    return Stage(
        "semi-supervised",
        1 - settings.burn_in,
        streams,
        [update],
        models=["teacher", "student"] if settings.keep == "teacher" else ["student", "teacher"],
        on_start=lambda: method.teacher.load_state_dict(method.student.state_dict()),
        get_ema_groups=get_ema_groups,
    )
