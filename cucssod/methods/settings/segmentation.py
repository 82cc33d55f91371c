"""The settings of the segmentation methods. A `*_DEFAULTS` table has a paper's values that differ from the fields'."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from cucssod.loading.crop_settings import CropSettings
from cucssod.methods.settings.base import EmadSettings, MethodSettings, TeacherSettings
from cucssod.models.segmenter_settings import SegmenterSettings
from cucssod.models.settings import DropoutSettings
from cucssod.settings import ConfigModel, Fraction, Table, merge_tables

LossName = Literal["cross-entropy", "ohem", "dice"]


class LossSettings(ConfigModel):
    labeled: tuple[LossName, ...] = Field(("cross-entropy",), min_length=1)
    """The loss on labelled images is the mean of the listed losses: any of "cross-entropy", "ohem" and "dice"."""
    ohem_probability: Fraction = 0.7
    """Online hard example mining (OHEM) selects the pixels whose true class has at most this probability."""
    ohem_pixels: PositiveInt = 200_000
    """OHEM raises its probability threshold until it selects this many pixels of each process's batch."""


class SegmentationSettings(MethodSettings):
    task: Literal["segmentation"] = "segmentation"
    """The task. In segmentation, the labels are masks."""
    views: CropSettings = CropSettings()
    model: SegmenterSettings = SegmenterSettings()
    loss: LossSettings = LossSettings()


# UniMatch on Pascal VOC: 80 epochs of 10,490 images
SEGMENTATION_DEFAULTS: Table = {
    "budget": {"steps": 104_900},
    "batch": {"labeled": 8, "unlabeled": 8},
    "optimizer": {"rate": 0.01, "backbone_rate": 0.1, "warmup": 0, "decay": "poly"},
    "model": {"backbone": {"batch_norm": "live", "frozen_stride": 0}},
}


class PixelLabelSettings(ConfigModel):
    source: Literal["student", "teacher"] = "student"
    """The model that predicts pseudo-labels on the weak view. The teacher is the student's EMA."""
    confidence: Fraction = 0.95
    """The minimum class probability at which a pixel gets a pseudo-label."""
    weight: NonNegativeFloat = 1
    """The weight of the losses on unlabelled images, relative to the loss on labelled images."""
    loss: Literal["cross-entropy", "dice", "both"] = "cross-entropy"
    """The loss on unlabelled images. "both" is the mean of cross-entropy and Dice loss."""
    smoothing: NonNegativeInt = 0
    """The number of iterations that average the probabilities over nearby pixels of similar colour (PAMR), before
    they become pseudo-labels."""
    labeled_share: float = Field(1, gt=0, le=1)
    """The fraction of batch.labeled that a step uses after the burn-in. It is rounded up per process."""
    after_steps: NonNegativeInt = 0
    """The burn-in is extended to this many steps. If it then takes over half of the run, the run stays supervised."""


class PixelCucSettings(DropoutSettings):
    filter: bool = False
    """Exclude pixels with a high class uncertainty u from the loss."""
    max_uncertainty: NonNegativeFloat = 0.005
    """With cuc.filter, a pixel is accepted only if its class uncertainty u is below this threshold."""


class FixMatchSettings(SegmentationSettings):
    pseudo: PixelLabelSettings = PixelLabelSettings()
    teacher: TeacherSettings = TeacherSettings()
    cuc: PixelCucSettings = PixelCucSettings()
    emad: EmadSettings = EmadSettings()


FIXMATCH_DEFAULTS: Table = merge_tables(SEGMENTATION_DEFAULTS, {"emad": {"enabled": False}})


# On Pascal VOC: 60 epochs of 10,490 images
UNIMATCH_V2_DEFAULTS: Table = merge_tables(
    FIXMATCH_DEFAULTS,
    {
        "budget": {"steps": 39_340},
        "batch": {"labeled": 16, "unlabeled": 16},
        "optimizer": {"name": "adamw", "rate": 2e-4, "backbone_rate": 0.025, "weight_decay": 0.01},
        "views": {"crop": 518},
        "model": {"architecture": "dpt", "width": 64, "backbone": {"name": "vit_small_patch14_dinov2.lvd142m"}},
        "pseudo": {"source": "teacher"},
        "teacher": {"momentum": 0.996, "keep": "teacher"},
    },
)


class PerturbationSettings(ConfigModel):
    strong_views: Literal[1, 2] = 2
    """The number of strong views per unlabelled image. With 1, the method is the paper's UniPerb."""
    feature_dropout: float = Field(0.5, ge=0, lt=1)
    """The channel dropout rate of the feature perturbation. With 0, the method is the paper's DusPerb."""


class UniMatchSettings(FixMatchSettings):
    unimatch: PerturbationSettings = PerturbationSettings()


class RoundSettings(ConfigModel):
    consistency: NonNegativeFloat = 0.25
    """The weight of the consistency loss between the student and the teacher."""
    masks: NonNegativeFloat = 0.25
    """The weight of the auxiliary branch's loss on the stored pseudo-masks."""
    restart: bool = True
    """Reset the student to the run's initial weights before each round. If false, training continues from the
    previous stage."""


class ThreeStageSettings(SegmentationSettings):
    teacher: TeacherSettings = TeacherSettings()
    rounds: RoundSettings = RoundSettings()


# On Pascal VOC: 10,000 steps, then 60,000 in each round
THREE_STAGE_DEFAULTS: Table = merge_tables(
    SEGMENTATION_DEFAULTS,
    {
        "budget": {"steps": 130_000},
        "batch": {"labeled": 1, "unlabeled": 9},
        "optimizer": {"name": "adamw", "rate": 3e-5, "weight_decay": 0, "decay": "constant"},
        "views": {"scale": [0.5, 1.5]},
        "model": {
            "architecture": "deeplabv2",
            "output_stride": 8,
            "rates": [6, 12],
            "backbone": {"name": "resnet101.tv_in1k", "batch_norm": "frozen"},
        },
        "teacher": {"burn_in": 1 / 13, "keep": "teacher"},
    },
)
