"""The settings that detection and segmentation methods share."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from cucssod.engine.settings import EngineSettings
from cucssod.loading.settings import BatchSettings
from cucssod.settings import ConfigModel, Fraction

BurnInFraction = Annotated[float, Field(ge=0, lt=1)]


class MethodSettings(EngineSettings):
    format: Literal[1] = 1
    """The format version of this file."""
    method: str = "supervised"
    """The training method. `cucssod train --help` lists the choices."""
    preset: str = "paper"
    """The preset that supplies the settings that this file omits: cpu, gpu, fast or paper."""
    batch: BatchSettings = BatchSettings()


class TeacherSettings(ConfigModel):
    burn_in: BurnInFraction = 0
    """The fraction of the run that trains only on labelled images, before the teacher is initialised."""
    momentum: Fraction = 0.999
    """The maximum EMA momentum of the teacher."""
    memory: PositiveFloat = 0.1
    """The maximum EMA window as a fraction of the stage's steps. It lowers the momentum in short runs."""
    keep: Literal["teacher", "student"] = "student"
    """The model that is saved if validation does not select one."""


class EmadSettings(ConfigModel):
    enabled: bool = True
    """Update the teacher with a separate EMA momentum per module (EMAD)."""
    head_momentum: Fraction = 0.5
    """The fixed EMA momentum of the head. The other modules follow the teacher's momentum schedule."""
    batch_norm: bool = True
    """Apply each module's EMA to its running batch-norm statistics too. If false, they are copied from the student."""
