"""The classes of the built-in methods. `settings/registry.py` has the same table without torch."""

from cucssod.methods.base import Method
from cucssod.methods.instant_teaching import InstantTeaching
from cucssod.methods.pseudo_labels import Candidates as Candidates
from cucssod.methods.pseudo_labels import Filter as Filter
from cucssod.methods.rounds import CucInRounds
from cucssod.methods.segmentation.fixmatch import FixMatch
from cucssod.methods.segmentation.supervised import SupervisedSegmentation
from cucssod.methods.segmentation.three_stage import ThreeStage
from cucssod.methods.segmentation.unimatch import UniMatch
from cucssod.methods.segmentation.unimatch_v2 import UniMatchV2
from cucssod.methods.soft_teacher import SoftTeacher
from cucssod.methods.soft_teacher_cuc import SoftTeacherCUC as SoftTeacherCUC
from cucssod.methods.stac import Stac
from cucssod.methods.supervised import Supervised
from cucssod.methods.synthesis.method import Synthesis
from cucssod.methods.unbiased_teacher import UnbiasedTeacher

BUILT_IN: dict[str, dict[str, type[Method]]] = {
    "detection": {
        "supervised": Supervised,
        "soft-teacher": SoftTeacher,
        "soft-teacher-cuc": CucInRounds,
        "stac": Stac,
        "unbiased-teacher": UnbiasedTeacher,
        "instant-teaching": InstantTeaching,
        "synthesis": Synthesis,
    },
    "segmentation": {
        "supervised": SupervisedSegmentation,
        "fixmatch": FixMatch,
        "unimatch": UniMatch,
        "unimatch-v2": UniMatchV2,
        "three-stage": ThreeStage,
    },
}
