"""Compare rules that select the images to label with random selection, by the mAP of short supervised runs.

    python selection.py DATA --out DIR [--seeds 3] [--steps 170] [--size 96] [--rules random coverage]

DATA holds train.json and val.json. Each seed has its own pool, a random 80% of train.json, so that a deterministic rule
also varies. The first round labels as many images as 5% of train.json. The second round continues from the run on the
random first round, and each rule adds as many boxes as another random 5% has. Completed runs are not repeated.
"""

import argparse
import json
import shutil
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from common import print_table
from sklearn.cluster import KMeans
from sklearn.metrics import pairwise_distances_argmin

import cucssod
from cucssod.data import active_learning
from cucssod.data.dataset import Dataset
from cucssod.data.formats.coco_writer import encode_coco
from cucssod.data.locate import locate_images
from cucssod.data.read import read_labeled
from cucssod.engine.device import open_device_context
from cucssod.files import open_atomic, write_bytes
from cucssod.inference.embedding import embed_shard
from cucssod.models.image_encoder import ENCODER_NAME, ImageEncoder
from cucssod.models.pretrained import fetch_weights
from cucssod.tasks.detection.predictor import detect_objects, open_detector

POOL_FRACTION, ROUND_FRACTION = 0.8, 0.05
# A smaller model than the fast preset's, so that a run takes under a minute on one core.
SETTINGS = {
    "model.backbone.frozen_stride": 8,
    "model.pyramid.width": 64,
    "model.roi.width": 256,
    "model.roi.samples": 32,
    "model.roi.cells": 5,
}


@dataclass
class Experiment:
    """One seed. All image indices refer to `train`."""

    arguments: argparse.Namespace
    train: Dataset
    seed: int

    def __post_init__(self) -> None:
        self.count = round(ROUND_FRACTION * len(self.train))
        self.pool = np.random.default_rng(self.seed).permutation(len(self.train))[
            : int(POOL_FRACTION * len(self.train))
        ]
        self.labeled, self.unlabeled = self.pool[: self.count], np.sort(self.pool[self.count :])
        self.directory = self.arguments.out / f"seed-{self.seed}"
        self.first_run = self.directory / "first-random"

    @cached_property
    def embeddings(self) -> np.ndarray:
        if not (path := self.arguments.out / "embeddings.npy").exists():
            columns, _ = embed_shard(ImageEncoder(fetch_weights(ENCODER_NAME)), self.train)
            with open_atomic(path) as file:
                np.save(file, columns["embedding"])
        return np.load(path)

    def write_dataset(self, name: str, dataset: Dataset) -> Path:
        write_bytes(path := self.directory / f"{name}.json", encode_coco(dataset, path))
        return path

    def score_rule(self, round_name: str, rule: str) -> dict[str, float]:
        """Return the mAP and the label counts of a rule, training on its selection unless that result is stored."""
        name = f"{round_name}-{rule}"
        if (result_path := self.directory / f"{name}.result").exists():
            return json.loads(result_path.read_text())
        indices, init = RULES[round_name][rule](self), None
        if round_name == "second":
            self.score_rule("first", "random")
            box_budget = self.train.image_counts[self.pool[self.count : 2 * self.count]].sum()
            added_count = np.searchsorted(self.train.image_counts[indices].cumsum(), box_budget) + 1
            indices, init = np.concatenate([self.labeled, indices[:added_count]]), self.first_run
        labeled, run = self.train.select_images(np.sort(indices)), self.directory / name
        shutil.rmtree(run, ignore_errors=True)
        options = {"steps": self.arguments.steps, "size": self.arguments.size, "seed": self.seed, "init": init}
        cucssod.train(
            self.write_dataset(name, labeled), out=run, val="none", preset="fast", settings=SETTINGS, **options
        )
        result = {"map": 100 * cucssod.evaluate(run, self.arguments.data / "val.json").map}
        result |= {
            "images": len(labeled),
            "boxes": len(labeled.boxes),
            "classes": int((labeled.class_counts > 0).sum()),
        }
        write_bytes(result_path, json.dumps(result).encode())
        return result


def select_cluster_centers(experiment: Experiment) -> np.ndarray:
    """Return the image nearest to each k-means centroid."""
    embeddings = active_learning.normalize_embeddings(experiment.embeddings[experiment.pool])
    centroids = KMeans(experiment.count, random_state=experiment.seed).fit(embeddings).cluster_centers_
    return experiment.pool[np.unique(pairwise_distances_argmin(centroids, embeddings))]


def select_k_centers(experiment: Experiment) -> np.ndarray:
    embeddings = active_learning.normalize_embeddings(experiment.embeddings[experiment.pool])
    return experiment.pool[
        active_learning.select_diverse_samples(np.ones(len(embeddings)), embeddings, experiment.count)
    ]


def select_by_coverage(experiment: Experiment) -> np.ndarray:
    """Apply the rule of `select` without a run."""
    embeddings = experiment.embeddings[experiment.pool]
    return experiment.pool[active_learning.select_typical_images(embeddings, experiment.count)]


def select_by_remaining_coverage(experiment: Experiment) -> np.ndarray:
    """Apply the rule of `select --exclude` without a run."""
    embeddings, labeled = (experiment.embeddings[indices] for indices in (experiment.unlabeled, experiment.labeled))
    return experiment.unlabeled[active_learning.select_typical_images(embeddings, 3 * experiment.count, labeled)]


def select_with_run(experiment: Experiment) -> np.ndarray:
    """Return the images that `select --run` selects, in order."""
    data = experiment.write_dataset("pool", experiment.train.select_images(experiment.unlabeled).drop_labels())
    options = {"run": experiment.first_run, "out": experiment.directory / "review", "overwrite": True}
    indices = {name: index for index, name in enumerate(experiment.train.file_names)}
    return np.array([indices[name] for name in cucssod.select(data, count=3 * experiment.count, **options).selected])


def select_by_entropy_and_distance(experiment: Experiment) -> np.ndarray:
    """Rank images by their summed entropy times the distance of their box embeddings to those already selected."""
    pool = experiment.train.select_images(experiment.unlabeled)
    with open_device_context() as hardware:
        detector, metadata = open_detector(experiment.first_run, hardware)
        boxes, _ = detect_objects(
            detector, pool, metadata.views, hardware, metadata.rule.with_candidate_threshold(0.25)
        )
    embeddings, entropies = (
        np.zeros((len(pool), boxes.embedding.shape[1])),
        active_learning.compute_score_entropy(boxes),
    )
    np.add.at(embeddings, boxes.image, (boxes.embedding - boxes.embedding.mean(0, np.float32)) * entropies[:, None])
    weights = active_learning.compute_image_entropy(replace(pool, classes=metadata.classes, boxes=boxes))
    return experiment.unlabeled[active_learning.select_diverse_samples(weights, embeddings, 3 * experiment.count)]


RULES: dict[str, dict[str, Callable[[Experiment], np.ndarray]]] = {
    "first": {
        "random": lambda experiment: experiment.labeled,
        "coverage": select_by_coverage,
        "k-means": select_cluster_centers,
        "k-center": select_k_centers,
    },
    "second": {
        "random": lambda experiment: experiment.pool[experiment.count :],
        "select-run": select_with_run,
        "coverage": select_by_remaining_coverage,
        "entropy-distance": select_by_entropy_and_distance,
    },
}


def format_mean(values: list[float], sign: str = "") -> str:
    return f"{statistics.mean(values):{sign}.1f}" + (f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=170)
    parser.add_argument("--size", type=int, default=96)
    parser.add_argument("--rules", nargs="+", help="run only these rules, and random")
    arguments = parser.parse_args()
    train = locate_images(read_labeled(arguments.data / "train.json", "train"))
    experiments = [Experiment(arguments, train, seed) for seed in range(arguments.seeds)]
    for round_name, rules in RULES.items():
        rows = []
        for rule in (rule for rule in rules if rule in ["random", *(arguments.rules or rules)]):
            results = [experiment.score_rule(round_name, rule) for experiment in experiments]
            scores = [result["map"] for result in results]
            random_scores = [experiment.score_rule(round_name, "random")["map"] for experiment in experiments]
            gain = "" if rule == "random" else format_mean(np.subtract(scores, random_scores).tolist(), "+")
            counts = (statistics.mean(result[key] for result in results) for key in ("images", "boxes", "classes"))
            rows.append([rule, format_mean(scores), gain, *(f"{count:.1f}" for count in counts)])
        print_table([f"{arguments.data.name}, {round_name} 5%", "mAP", "Gain", "Images", "Boxes", "Classes"], rows)


if __name__ == "__main__":
    main()
