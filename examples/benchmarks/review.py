"""Measure what a run's doubts are worth, and print the tables as Markdown.

    python review.py DATA RUN... --out DIR

DATA holds train.json, val.json and unlabeled-5.json, and each RUN was trained on its labeled-5.json. Thresholds are
chosen on val.json; every figure is measured on the pool, against its labels in train.json.
"""

import argparse
import csv
import json
import statistics
from pathlib import Path

import numpy as np
from common import print_table

import cucssod

PLANTED_SHARE, TARGETS = 0.05, (0.8, 0.9, 0.95)
KINDS = ("missing label", "wrong class", "misplaced box", "no object")


def pool_truth(data: Path) -> dict:
    train, pool = (json.loads((data / name).read_text()) for name in ("train.json", "unlabeled-5.json"))
    ids = {image["id"] for image in pool["images"]}
    return train | {"images": pool["images"], "annotations": [b for b in train["annotations"] if b["image_id"] in ids]}


def insert_label_errors(truth: dict, rng: np.random.Generator) -> tuple[dict, list[tuple[str, dict]]]:
    """Equally many errors of each kind, and the box that each is about."""
    boxes, images = [dict(box) for box in truth["annotations"]], {image["id"]: image for image in truth["images"]}
    planted, classes = [], sorted({box["category_id"] for box in boxes})
    for number, row in enumerate(rng.choice(len(boxes), round(PLANTED_SHARE * len(boxes)), replace=False)):
        kind, box = KINDS[number % len(KINDS)], boxes[row]
        (x, y, width, height), image = box["bbox"], images[box["image_id"]]
        if kind == "wrong class":
            box["category_id"] = int(rng.choice([other for other in classes if other != box["category_id"]]))
        elif kind == "misplaced box":  # to an IoU of about 0.4
            box["bbox"] = [x + rng.choice([-1, 1]) * width / 4, y + rng.choice([-1, 1]) * height / 4, width, height]
        elif kind == "no object":
            corner = rng.random(2) * [image["width"] - width, image["height"] - height]
            boxes.append(box := box | {"id": 10**9 + number, "bbox": [*corner.tolist(), width, height]})
        planted.append((kind, box))
    removed = {box["id"] for kind, box in planted if kind == "missing label"}
    return truth | {"annotations": [box for box in boxes if box["id"] not in removed]}, planted


def is_reported(kind: str, box: dict, file_name: str, rows: list[dict]) -> bool:
    if kind != "missing label":
        return any(row["label_id"] == str(box["id"]) for row in rows)
    from pycocotools.mask import iou

    reported_boxes = [
        [float(r[key]) for key in ("x", "y", "width", "height")] for r in rows if r["file_name"] == file_name
    ]
    return bool(reported_boxes) and iou(reported_boxes, [box["bbox"]], [0]).max() >= 0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    truth, common = pool_truth(given.data), {"images": given.data, "overwrite": True}
    names = {image["id"]: image["file_name"] for image in truth["images"]}
    (clean := given.out / "truth.json").write_text(json.dumps(truth))
    figures: dict[str, list[float]] = {}
    for seed, run in enumerate(given.runs):
        for name, value in cucssod.uncertainty(run, clean, out=given.out / "clean", **common).auroc.items():
            figures.setdefault(f"AUROC: {name}", []).append(value)
        for target in TARGETS:
            options = {"val": given.data / "val.json", "min_precision": target, "out": given.out / "labels.json"}
            try:
                quality = cucssod.evaluate(
                    cucssod.pseudolabel(run, clean, **options, **common).out, clean
                ).label_quality
            except cucssod.InputError as refusal:
                print(refusal)
                continue
            figures.setdefault(f"`--min-precision {target}`: precision", []).append(quality.precision)
            figures.setdefault(f"`--min-precision {target}`: recall", []).append(quality.recall)
        changed, planted = insert_label_errors(truth, np.random.default_rng(seed))
        (file := given.out / "planted.json").write_text(json.dumps(changed))
        cucssod.uncertainty(run, file, out=given.out / "planted", **common)
        with (given.out / "planted" / "label-errors.csv").open(encoding="utf-8") as table:
            rows = list(csv.DictReader(table))[: 2 * len(planted)]
        outcomes = [(kind, is_reported(kind, box, names[box["image_id"]], rows)) for kind, box in planted]
        for kind in (*KINDS, "all"):
            fraction = statistics.fmean(hit for other, hit in outcomes if kind in (other, "all"))
            figures.setdefault(f"Planted errors found: {kind}", []).append(fraction)
    rows = [[name, f"{statistics.mean(v):.3f}", f"{min(v):.3f} to {max(v):.3f}", len(v)] for name, v in figures.items()]
    print_table([given.data.name, "Mean", "Range", "Runs"], rows)


if __name__ == "__main__":
    main()
