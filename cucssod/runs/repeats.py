"""Grouping of runs that repeat one experiment, so that a mean over them is meaningful."""

import json
import math
import re
import tomllib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cucssod.data.names import get_base_name
from cucssod.files import read_text

FOLD_FILE = re.compile(r"(.*)\.\d+@([\d.]+)(-unlabeled)?\.json")  # as `split` names it: stem, fold and percent
FOLD_SIZE_TOLERANCE = 0.1  # the stac protocol draws with replacement, so its folds differ in size
DATA_ROLES = ("labeled", "unlabeled", "val")


@dataclass(frozen=True)
class Experiment:
    """The inputs of a finished run, as it stored them."""

    name: str
    seed: int
    recipe: dict[str, Any]  # the settings without the seed and the logging, and the initial weights
    data: list[dict[str, Any]]  # the source, image count and fingerprint of each of DATA_ROLES

    def is_identical_to(self, other: Experiment) -> bool:
        return self.seed == other.seed and self.data[0]["fingerprint"] == other.data[0]["fingerprint"]

    def is_comparable_to(self, other: Experiment) -> bool:
        # A holdout depends on the seed, and a pool loses the images of each run's labelled fold.
        has_holdout = self.data[0]["source"] == self.data[2]["source"]
        may_vary = (has_holdout, True, has_holdout)
        return self.recipe == other.recipe and all(map(_is_same_data, self.data, other.data, may_vary, strict=True))


def group_repeats(paths: Iterable[Path]) -> dict[str, list[Path]]:
    """Return the runs that differ only in seed or fold, by a unique name. Any other path is a group of its own."""
    groups: list[dict[Path, Experiment]] = []
    singles = {}
    for path in paths:
        if (experiment := _read_experiment(path)) is None:
            singles[str(path)] = [path]
            continue
        for group in groups:
            if all(experiment.is_comparable_to(run) and not experiment.is_identical_to(run) for run in group.values()):
                group[path] = experiment
                break
        else:
            groups.append({path: experiment})
    first_runs = [next(iter(group.items())) for group in groups]
    name_counts = Counter(experiment.name for _, experiment in first_runs)
    names = [run.name if name_counts[run.name] == 1 else f"{run.name}, as {path}" for path, run in first_runs]
    return dict(zip(names, map(list, groups), strict=True)) | singles


def _read_experiment(path: Path) -> Experiment | None:
    """Return None unless `path` is the directory of a finished run."""
    try:
        summary, record = (json.loads(read_text(path / name)) for name in ("summary.json", "data.json"))
        recipe = tomllib.loads(read_text(path / "config.toml"))
        # The time of a --baseline run is measured, so it is its parent's budget that repeats.
        if path.name == "baseline" and (parent := _read_experiment(path.parent)):
            recipe["budget"] = parent.recipe
        seed = recipe.pop("seed")
        recipe |= {"log": None, "start": {key: file for key, file in record.get("start", {}).items() if file}}
        fold = FOLD_FILE.fullmatch(record["labeled"]["source"])
        size = f"{fold[2]}%" if fold else f"{record['labeled']['images']} labelled"
        return Experiment(f"{summary['method']}, {size}", seed, recipe, [record[role] for role in DATA_ROLES])
    except KeyError, TypeError, ValueError:
        return None


def _is_same_data(first: dict[str, Any], second: dict[str, Any], may_vary: bool) -> bool:
    """Return whether two datasets are equal or folds of one split. With `may_vary`, an equal source suffices."""
    if first["fingerprint"] == second["fingerprint"]:
        return True
    if not math.isclose(first["images"], second["images"], rel_tol=FOLD_SIZE_TOLERANCE):
        return False
    names = [get_base_name(record["source"] or "") for record in (first, second)]
    first_fold, second_fold = map(FOLD_FILE.fullmatch, names)
    if first_fold and second_fold and names[0] != names[1]:
        return first_fold.groups() == second_fold.groups()
    return may_vary and first["source"] == second["source"]
