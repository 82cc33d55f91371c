"""The parts of CUC that the per-step teacher and self-training in rounds share."""

from cucssod.inference.detection import PseudoLabelThresholds
from cucssod.methods.pseudo_labels import Candidates, Filter
from cucssod.methods.settings.detection import CucSettings
from cucssod.models.settings import DropoutSettings


def build_cuc_filters(candidates: Candidates, cuc: CucSettings) -> list[Filter]:
    """Return the filter on class uncertainty, or no filter if `cuc.filter` is false."""
    return [Filter("cuc", candidates.uncertainty < cuc.max_uncertainty, ("class",))] if cuc.filter else []


def add_cuc_threshold(rule: PseudoLabelThresholds, cuc: CucSettings) -> PseudoLabelThresholds:
    """Return `rule` with the uncertainty threshold and the dropout of `cuc`."""
    dropout = DropoutSettings(dropout=cuc.dropout, passes=cuc.passes)
    return rule.model_copy(update={"max_uncertainty": cuc.max_uncertainty if cuc.filter else 1, "dropout": dropout})
