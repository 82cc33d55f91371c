"""Train a table of recipes on several data sets and seeds, and print their mAP or mIoU as Markdown.

    python recipes.py TABLE.toml DATA... --out DIR [--tune]

Each DATA folder holds train, val, labeled-N and unlabeled-N, as COCO .json files or as .txt lists of masks. Each table
of TABLE.toml is a recipe: `options` for `cucssod train`, `all_labels = true` to train on all of train, and `init` to go
on from the model of an earlier recipe. Finished runs are not repeated. With --tune, the score is on images held out
from train, and val is never opened. A second table sets the pseudo-boxes against train.json, which no run learns from.
"""

import argparse
import json
import os
import random
import shlex
import statistics
import tomllib
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import fields
from itertools import product
from pathlib import Path

from common import cucssod, print_table

from cucssod.engine.run_directory import RunDirectory
from cucssod.metrics.label_quality import LabelCounts

HELD_OUT_IMAGES = 250


def write_holdout(data: Path, fold: int, directory: Path) -> None:
    """Write val, and train and the pool without its images, into `folder`."""
    directory.mkdir(parents=True, exist_ok=True)
    parts = [("val", "train", True), ("train", "train", False), (f"unlabeled-{fold}", f"unlabeled-{fold}", False)]
    if (data / "train.txt").exists():
        lines = {source: (data / f"{source}.txt").read_text().splitlines() for _, source, _ in parts}
        with_masks = {line.split()[0] for line in lines["train"]} & set(lines[f"unlabeled-{fold}"])
        held = set(random.Random(0).sample(sorted(with_masks), HELD_OUT_IMAGES))
        for name, source, inside in parts:
            selected_lines = (line for line in lines[source] if (line.split()[0] in held) == inside)
            (directory / f"{name}.txt").write_text("\n".join(selected_lines))
        return
    files = {source: json.loads((data / f"{source}.json").read_text()) for _, source, _ in parts}
    held = set(random.Random(0).sample([i["id"] for i in files[f"unlabeled-{fold}"]["images"]], HELD_OUT_IMAGES))
    for name, source, inside in parts:
        images = [image for image in files[source]["images"] if (image["id"] in held) == inside]
        boxes = [box for box in files[source].get("annotations", []) if (box["image_id"] in held) == inside]
        (directory / f"{name}.json").write_text(json.dumps(files[source] | {"images": images, "annotations": boxes}))


def format_percent(values: Sequence[float]) -> str:
    """The mean, with the standard deviation."""
    return f"{100 * statistics.mean(values):.1f}" + (f" ± {100 * statistics.stdev(values):.1f}" if values[1:] else "")


def label_counts(runs: Sequence[Path]) -> LabelCounts | None:
    """Pseudo-boxes an image of each kind, over all logged steps of these runs."""
    if not (rows := [row for run in runs for row in RunDirectory(run).read_metrics() if "audit/correct" in row]):
        return None
    return LabelCounts(*(statistics.mean(row[f"audit/{kind.name}"] for row in rows) for kind in fields(LabelCounts)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--labeled", type=int, default=5, help="the N of labeled-N")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--options", default="", help="for every run, such as '--minutes 4'")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time; they share the cores")
    parser.add_argument("--tune", action="store_true")
    given = parser.parse_args()
    recipes, threads = tomllib.loads(given.table.read_text()), max(1, len(os.sched_getaffinity(0)) // given.jobs)
    directories = {data: given.out / f"{data.name}-{given.labeled}{'-tune' * given.tune}" for data in given.data}
    for data in given.data if given.tune else []:
        write_holdout(data, given.labeled, directories[data])

    def score_recipe(seed: int, name: str, data: Path) -> float:
        run, files = directories[data] / f"{name}-{seed}", directories[data] if given.tune else data
        kind = "txt" if (data / "train.txt").exists() else "json"
        recipe, result = recipes[name], run.with_name(f"{run.name}.json")
        own = [*shlex.split(given.options), *shlex.split(recipe.get("options", ""))]
        if not result.exists():
            few, pool = data / f"labeled-{given.labeled}.{kind}", files / f"unlabeled-{given.labeled}.{kind}"
            options = ["--labeled", files / f"train.{kind}" if recipe.get("all_labels") else few]
            options += ["--unlabeled", pool, "--val", "none", "--seed", seed, *own]
            options += ["--unlabeled-truth", data / "train.json"] if (data / "train.json").exists() else []
            if earlier := recipe.get("init"):
                scored[seed, earlier, data].result()  # it stands earlier in the queue, so it is under way
                options += ["--init", directories[data] / f"{earlier}-{seed}"]
            summary = cucssod("train", *options, "--images", data, "--out", run, "--resume", threads=threads).result
            scores = cucssod("eval", run, files / f"val.{kind}", "--images", data, threads=threads).result
            result.write_text(json.dumps(summary | scores | {"options": own}))
            (run / "state.pt").unlink()
        if (stored := json.loads(result.read_text()))["options"] != own:
            raise SystemExit(f"{run} was trained with {shlex.join(stored['options'])}. Choose another --out.")
        return stored["map" if kind == "json" else "miou"]

    scored: dict[tuple[int, str, Path], Future[float]] = {}
    with ThreadPoolExecutor(given.jobs) as pool:
        for job in product(range(given.seeds), recipes, given.data):
            scored[job] = pool.submit(score_recipe, *job)
        try:
            results = {job: future.result() for job, future in scored.items()}
        finally:
            pool.shutdown(cancel_futures=True)  # a failure or Ctrl-C must not wait for the whole table
    rows = [
        [name, *(format_percent([results[seed, name, data] for seed in range(given.seeds)]) for data in given.data)]
        for name in recipes
    ]
    print_table(["Recipe", *(data.name for data in given.data)], rows)

    rows = []
    for data, name in product(given.data, recipes):
        if counts := label_counts([directories[data] / f"{name}-{seed}" for seed in range(given.seeds)]):
            errors = (counts.wrong_class, counts.poor_box, counts.background)  # for each 100 true boxes
            shares = [counts.precision, counts.recall, *(n / (counts.correct + counts.missed) for n in errors)]
            rows.append([data.name, name, *(format_percent([share]) for share in shares)])
    if rows:
        print_table(["Data", "Recipe", "Precision", "Recall", "Wrong class", "Poor box", "Background"], rows)


if __name__ == "__main__":
    main()
