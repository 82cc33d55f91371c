"""Weigh the parts of `--method synthesis` on one class, in equal time, and print the table as Markdown.

    python synthesis.py DATA --out DIR [--name person] [--minutes 10] [--jobs 2]

DATA is as for recipes.py. Miss rate and AP are on val.json. The precision is that of the pseudo-boxes that
a run trained on, against train.json. Finished runs are not repeated.
"""

import argparse
import json
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
from common import cucssod, print_table
from recipes import format_percent

from cucssod.engine.run_directory import RunDirectory

RECIPES = {
    "base detector": ["--method", "supervised"],
    "self-training": ["--method", "synthesis", "--set", "synthesis.refine=false"],
    "+ PRC": ["--method", "synthesis", "--set", "game.generate=false"],
    "+ PRC and synthesis": ["--method", "synthesis"],
    "default": [],
}
COLUMNS = {"miss_rate": "Miss rate", "map_50": "AP50", "map": "mAP", "precision": "Pseudo-label precision"}


def label_precision(run: RunDirectory) -> float | None:
    rows = [row["audit/precision"] for row in run.read_metrics() if "audit/precision" in row]
    return float(np.mean(rows)) if rows else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--name", default="person")
    parser.add_argument("--minutes", default="10")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time; they share the cores")
    given = parser.parse_args()
    data, threads = given.data, max(1, len(os.sched_getaffinity(0)) // given.jobs)

    def score_recipe(seed: int, recipe: str) -> dict:
        run = RunDirectory(given.out / f"{recipe}-{seed}")
        if not (result := given.out / f"{recipe}-{seed}.json").exists():
            options = ["--labeled", data / "labeled-5.json", "--unlabeled", data / "unlabeled-5.json", "--val", "none"]
            options += ["--classes", given.name, "--minutes", given.minutes, "--seed", seed, *RECIPES[recipe]]
            options += ["--unlabeled-truth", data / "train.json", "--out", run.path, "--resume"]
            cucssod("train", *options, threads=threads)
            options = ["--classes", given.name, "--metric", "miss-rate"]
            scores = cucssod("eval", run.path, data / "val.json", *options, threads=threads).result
            result.write_text(json.dumps(scores | {"precision": label_precision(run)}))
            run.state.unlink()
        return json.loads(result.read_text())

    jobs = list(product(range(given.seeds), RECIPES))
    with ThreadPoolExecutor(given.jobs) as pool:
        results = dict(zip(jobs, pool.map(lambda job: score_recipe(*job), jobs), strict=True))

    def format_cell(recipe: str, key: str) -> str:
        values = [results[seed, recipe][key] for seed in range(given.seeds)]
        return format_percent(known) if (known := [value for value in values if value is not None]) else ""

    print_table(
        ["Recipe", *COLUMNS.values()], [[name, *(format_cell(name, key) for key in COLUMNS)] for name in RECIPES]
    )


if __name__ == "__main__":
    main()
