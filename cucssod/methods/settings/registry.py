"""The built-in methods by task and name, with what is needed to resolve their settings without importing them."""

from dataclasses import dataclass, field

from cucssod.data.dataset import TaskName
from cucssod.methods.settings import detection, segmentation
from cucssod.methods.settings.base import MethodSettings
from cucssod.settings import Table


@dataclass(frozen=True)
class MethodSpec:
    """The class variables of a built-in `Method`, under the same names."""

    task: TaskName
    Settings: type[MethodSettings]
    defaults: Table = field(default_factory=dict)
    needs_unlabeled: bool = True


DEFAULTS = {"detection": "soft-teacher-cuc", "segmentation": "fixmatch"}
METHOD_SPECS = {
    "detection": {
        "supervised": MethodSpec("detection", detection.DetectionRunSettings, needs_unlabeled=False),
        "soft-teacher": MethodSpec("detection", detection.SoftTeacherSettings),
        "soft-teacher-cuc": MethodSpec("detection", detection.CucInRoundsSettings, detection.SOFT_TEACHER_CUC_DEFAULTS),
        "stac": MethodSpec("detection", detection.StacSettings),
        "unbiased-teacher": MethodSpec(
            "detection", detection.UnbiasedTeacherSettings, detection.UNBIASED_TEACHER_DEFAULTS
        ),
        "instant-teaching": MethodSpec("detection", detection.InstantTeachingSettings),
        "synthesis": MethodSpec("detection", detection.SynthesisRunSettings, detection.SYNTHESIS_DEFAULTS),
    },
    "segmentation": {
        "supervised": MethodSpec(
            "segmentation", segmentation.SegmentationSettings, segmentation.SEGMENTATION_DEFAULTS, needs_unlabeled=False
        ),
        "fixmatch": MethodSpec("segmentation", segmentation.FixMatchSettings, segmentation.FIXMATCH_DEFAULTS),
        "unimatch": MethodSpec("segmentation", segmentation.UniMatchSettings, segmentation.FIXMATCH_DEFAULTS),
        "unimatch-v2": MethodSpec("segmentation", segmentation.FixMatchSettings, segmentation.UNIMATCH_V2_DEFAULTS),
        "three-stage": MethodSpec("segmentation", segmentation.ThreeStageSettings, segmentation.THREE_STAGE_DEFAULTS),
    },
}
