"""The settings of the detection methods. A `*_DEFAULTS` table has a paper's values that differ from the fields'."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from cucssod.data.dataset import Dataset
from cucssod.loading.settings import ViewSettings
from cucssod.methods.settings.base import BurnInFraction, EmadSettings, MethodSettings, TeacherSettings
from cucssod.models.refiner_settings import RefinerSettings
from cucssod.models.settings import DetectorSettings, DropoutSettings, JitterSettings
from cucssod.settings import ConfigModel, Fraction, Table


class DetectionRunSettings(MethodSettings):
    task: Literal["detection"] = "detection"
    """The task. In detection, the labels are bounding boxes."""
    views: ViewSettings = ViewSettings()
    model: DetectorSettings = DetectorSettings()

    @model_validator(mode="after")
    def _check_flip_weights(self) -> Self:
        if self.views.marked_flip and not self.model.roi.mirror_weights:
            raise ValueError("views.marked_flip needs model.roi.mirror_weights=true. Set that, or set it to 0.")
        return self

    def resolve_auto_size(self, labeled: Dataset) -> Self:
        """Return a copy in which the settings that depend on `labeled` are resolved."""
        return self.model_copy(update={"views": self.views.resolve_auto_size(labeled)})


class PseudoLabelSettings(ConfigModel):
    weight: NonNegativeFloat = 4
    """The weight of the losses on unlabelled images."""
    candidate_score: Fraction = 0.5
    """The score threshold above which a teacher's detection is a pseudo-label candidate."""
    class_score: Fraction = 0.9
    """The score threshold above which a candidate is used in the classification loss."""
    class_share: NonNegativeFloat = 0
    """If above 0, each class's threshold rises from class_score until the class's pseudo-boxes per image are this
    fraction of its labelled boxes per image."""
    rpn_score: Fraction = 0.9
    """The score threshold above which a candidate is used in the RPN losses."""
    max_jitter: NonNegativeFloat = 0.02
    """The box uncertainty below which a candidate is used in the box regression loss."""


class SoftTeacherSettings(DetectionRunSettings):
    teacher: TeacherSettings = TeacherSettings()
    pseudo: PseudoLabelSettings = PseudoLabelSettings()
    jitter: JitterSettings = JitterSettings()


class CucSettings(DropoutSettings):
    filter: bool = True
    """Exclude pseudo-boxes with a high class uncertainty u from the classification loss."""
    max_uncertainty: NonNegativeFloat = 0.05
    """With cuc.filter, a pseudo-box is accepted only if its class uncertainty u is below this threshold."""
    weighted_loss: bool = True
    """Multiply each RoI's weight in the classification loss by 1 - u."""


class SoftTeacherCucSettings(SoftTeacherSettings):
    cuc: CucSettings = CucSettings()
    emad: EmadSettings = EmadSettings()


SOFT_TEACHER_CUC_DEFAULTS: Table = {"pseudo": {"class_score": 0.7}, "model": {"roi": {"dropout": 0.3}}}


class RoundSettings(ConfigModel):
    count: Annotated[int, Field(ge=0, le=100)] = 0
    """The number of self-training rounds, before each of which the teacher labels the unlabelled images. With 0, it
    labels each step's batch instead. Of [pseudo], rounds use only weight and class_score."""
    tiles: bool = True
    """Also use rounds if views.tile is set. If false, the teacher then labels each step's batch."""
    teacher: str = ""
    """An earlier run, a model file or hf:ID that labels the unlabelled images, in one round. The run's own model labels
    only the classes that this teacher lacks."""
    ignore_score: Fraction = 1
    """A box above this score that a filter rejects is neither object nor background. With 1, all are background."""
    jitter_penalty: NonNegativeFloat = 0
    """Above 0, a box's certainty is (1 - u) * exp(-jitter_penalty * jitter), where jitter is its spread over the
    teacher's views. cuc.filter compares score * certainty with pseudo.class_score, and it is the weight of
    cuc.weighted_loss."""
    after_steps: NonNegativeInt = 400
    """With rounds.count above 0, the burn-in is extended to this many steps or to eight epochs, whichever is longer.
    If it then takes over half of the run, the run stays supervised. 0 disables the extension."""
    encoder: str = "vit_small_patch14_dinov2.lvd142m"
    """The frozen timm model whose features refine the pseudo-labels, or "" for none. It is not part of the trained
    detector, and is not used with rounds.teacher."""
    encoder_weights: str = ""
    """The path of the encoder's weights, or "" to download them."""


class CucInRoundsSettings(SoftTeacherCucSettings):
    rounds: RoundSettings = RoundSettings()


class SelfTrainingSettings(ConfigModel):
    burn_in: BurnInFraction = 0.5
    """The fraction of the run that trains only on labelled images, before the pseudo-labels are predicted."""
    score: Fraction | Literal["auto"] = 0.9
    """The score threshold above which a detection becomes a pseudo-box. "auto" selects the one at which the unlabelled
    images get 80% of the labelled images' boxes per image."""
    weight: NonNegativeFloat = 2
    """The weight of the losses on unlabelled images."""


class StacSettings(DetectionRunSettings):
    self_training: SelfTrainingSettings = SelfTrainingSettings()


class UnbiasedSettings(ConfigModel):
    score: Fraction = 0.7
    """The score threshold above which a teacher's detection becomes a pseudo-box."""
    weight: NonNegativeFloat = 4
    """The weight of the losses on unlabelled images."""
    focus: NonNegativeFloat = 1.5
    """The focal loss's gamma: each RoI's cross-entropy is multiplied by (1 - p) to this power."""


class UnbiasedTeacherSettings(DetectionRunSettings):
    teacher: TeacherSettings = TeacherSettings()
    unbiased: UnbiasedSettings = UnbiasedSettings()


UNBIASED_TEACHER_DEFAULTS: Table = {"teacher": {"burn_in": 2000 / 180_000, "momentum": 0.9996, "keep": "teacher"}}


class InstantSettings(ConfigModel):
    burn_in: BurnInFraction = 0
    """The fraction of the run that trains only on labelled images."""
    score: Fraction = 0.9
    """The score threshold above which a detection becomes a pseudo-box."""
    weight: NonNegativeFloat = 1
    """The weight of the losses on unlabelled images."""
    mixup: Fraction = 0.5
    """The probability that a strong view is combined with a labelled image by Mixup. Otherwise, Mosaic is used."""


class InstantTeachingSettings(DetectionRunSettings):
    instant: InstantSettings = InstantSettings()


class AdversarialSettings(ConfigModel):
    generate: bool = True
    """Train a generator and two discriminators. If false, the PRC trains only on real crops."""
    batch: PositiveInt = 16
    """The number of object crops per step, and likewise of background crops and of unlabelled crops."""
    width: PositiveInt = 24
    """The number of channels in the finest layer of the generator and the discriminators."""
    rate: PositiveFloat = 2e-4
    """The discriminators' learning rate, with Adam."""
    generator_rate: PositiveFloat = 4e-5
    """The generator's learning rate. The generator is warmed up first, and a higher rate blurs its output."""
    refiner_rate: PositiveFloat = 5e-4
    """The PRC's learning rate."""
    matching: NonNegativeFloat = 0.02
    """The weight of the generator's feature matching loss (mu in the paper)."""
    refiner_matching: NonNegativeFloat = 0.02
    """The weight of the PRC's feature matching loss (lambda_f in the paper)."""
    classification: NonNegativeFloat = 10
    """The weight of the PRC's classification losses (lambda_c in the paper)."""
    saturating: bool = False
    """Use the saturating generator loss log(1 - D) of equation 2. If false, use -log D, whose gradient does not
    vanish early in training."""


class SynthesisSettings(ConfigModel):
    refine: bool = True
    """Train the post-refinement classifier (PRC) and the generator. If false, only the detector predicts the
    pseudo-labels."""
    share: float = Field(0.4, gt=0, lt=1)
    """The fraction of the run after the burn-in that trains the PRC and the generator."""
    images: PositiveInt = 500
    """The maximum number of labelled images, and likewise of unlabelled images, from which crops are extracted."""
    score: Fraction = 0.5
    """The PRC probability above which a detection becomes a pseudo-box."""
    consistency: NonNegativeFloat = 1
    """The weight of the consistency loss between a foreground RoI and a randomly shifted copy."""
    neighborhood: PositiveFloat = 0.1
    """The maximum shift of each edge of that copy, as a fraction of the RoI's width or height."""


class SynthesisRunSettings(StacSettings):
    synthesis: SynthesisSettings = SynthesisSettings()
    refiner: RefinerSettings = RefinerSettings()
    game: AdversarialSettings = AdversarialSettings()

    def resolve_auto_size(self, labeled: Dataset) -> Self:
        widths, heights = labeled.boxes.xywh[:, 2:].T
        aspect, (short, long) = np.median(widths / heights), sorted(self.refiner.crop)
        side = (short + long) // 16 * 8
        crop = (short, long) if aspect < 0.7 else (long, short) if aspect > 1 / 0.7 else (side, side)
        return (
            super()
            .resolve_auto_size(labeled)
            .model_copy(update={"refiner": self.refiner.model_copy(update={"crop": crop})})
        )


SYNTHESIS_DEFAULTS: Table = {"self_training": {"burn_in": 0.3, "score": 0.95, "weight": 0.5}}
