"""The training methods, one module per paper. Subclass one to implement a custom method."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cucssod.methods.settings.registry import DEFAULTS

if TYPE_CHECKING:
    from cucssod.methods.builtin import (
        BUILT_IN,
        Candidates,
        CucInRounds,
        Filter,
        FixMatch,
        InstantTeaching,
        Method,
        SoftTeacher,
        SoftTeacherCUC,
        Stac,
        Supervised,
        SupervisedSegmentation,
        Synthesis,
        ThreeStage,
        UnbiasedTeacher,
        UniMatch,
        UniMatchV2,
    )

__all__ = [
    "BUILT_IN", "DEFAULTS",
    "Candidates", "CucInRounds", "Filter", "FixMatch", "InstantTeaching", "Method", "SoftTeacher", "SoftTeacherCUC",
    "Stac", "Supervised", "SupervisedSegmentation", "Synthesis", "ThreeStage", "UnbiasedTeacher", "UniMatch",
    "UniMatchV2",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """Import the methods on first use, so that `cucssod.methods.settings` does not import torch."""
    if name not in __all__:
        raise AttributeError(f"module 'cucssod.methods' has no attribute {name!r}")
    return getattr(import_module("cucssod.methods.builtin"), name)
