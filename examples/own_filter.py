"""A custom pseudo-label filter with its own setting. Run this in the examples directory:

cucssod train --labeled L.json --unlabeled IMAGES --out RUN --method own_filter:NoSlivers --set max_aspect=3
"""

from pydantic import Field

from cucssod.methods import Candidates, CucInRounds, Filter
from cucssod.methods.rounds import CucInRoundsSettings


class NoSliversSettings(CucInRoundsSettings):
    max_aspect: float = Field(4, gt=0)
    """The maximum ratio of a pseudo-box's long side to its short side."""


class NoSlivers(CucInRounds):
    Settings = NoSliversSettings
    settings: NoSliversSettings

    def filters(self, candidates: Candidates) -> list[Filter]:
        # Each tensor has a row per image: xyxy is [B, K, 4]; scores, uncertainty and jitter are [B, K].
        sides = candidates.xyxy[..., 2:] - candidates.xyxy[..., :2]
        compact = sides.amax(-1) <= self.settings.max_aspect * sides.amin(-1)
        # The progress display and metrics.jsonl report the remaining box count under the filter's name.
        return [*super().filters(candidates), Filter("aspect", compact)]
