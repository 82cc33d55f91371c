"""Time every command on generated input of COCO's size, beside json.load, pycocotools and `import torch`.

python scale.py --out DIR [--shrink 10]
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

import numpy as np
from common import Measured, cucssod, measure_command, print_table
from PIL import Image

CLASSES, WIDTH, HEIGHT = 80, 640, 480
SIZES = {"train2017": (118_000, 860_000), "val2017": (5_000, 36_800)}  # images and boxes
DETECTIONS_PER_IMAGE = 88
PYCOCOTOOLS = """
import sys
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
truth = COCO(sys.argv[2])
scorer = COCOeval(truth, truth.loadRes(sys.argv[1]), "bbox")
scorer.evaluate(), scorer.accumulate(), scorer.summarize()
print(scorer.stats.tolist())
"""
# The smallest network keeps a pass over every image short, and leaves the costs of scale in plain view.
TINY = [
    "--config",
    Path(__file__).parents[2] / "cucssod" / "presets/detection/demo.toml",
    "--preset",
    "cpu",
    "--size",
    64,
]


def generate_datasets(out: Path, shrink: int) -> None:
    """Records are like COCO's, polygons included. Each image is smooth noise of its own."""
    rng = np.random.default_rng(0)
    (out / "annotations").mkdir(parents=True)
    for name, sizes in SIZES.items():
        image_count, box_count = (size // shrink for size in sizes)
        (out / name).mkdir()
        images = [{"id": i, "file_name": f"{i:012}.jpg", "width": WIDTH, "height": HEIGHT} for i in range(image_count)]
        for image in images:
            noise = rng.integers(0, 256, (HEIGHT // 16, WIDTH // 16, 3), np.uint8)
            Image.fromarray(noise).resize((WIDTH, HEIGHT)).save(out / name / image["file_name"])
        owners, labels = rng.integers(image_count, size=box_count), rng.zipf(1.4, box_count) % CLASSES + 1
        xywh = rng.uniform([0, 0, 8, 8], [400, 280, 240, 200], (box_count, 4)).round(2)
        polygons = rng.uniform(0, HEIGHT, (1000, 1, 56)).round(2).tolist()
        boxes = [
            {"id": i + 1, "image_id": owner, "category_id": label, "bbox": box, "area": round(box[2] * box[3], 2)}
            | {"iscrowd": 0, "segmentation": polygons[i % 1000]}
            for i, (owner, label, box) in enumerate(zip(owners.tolist(), labels.tolist(), xywh.tolist(), strict=True))
        ]
        categories = [{"id": number, "name": f"class {number}"} for number in range(1, CLASSES + 1)]
        coco = {"info": {}, "images": images, "annotations": boxes, "categories": categories}
        (out / "annotations" / f"instances_{name}.json").write_text(json.dumps(coco))

    near = rng.integers(box_count, size=DETECTIONS_PER_IMAGE * image_count)
    guesses = np.where(rng.random(len(near)) < 0.5, labels[near], rng.integers(1, CLASSES + 1, len(near)))
    moved = np.abs(xywh[near] + rng.normal(0, 12, (len(near), 4))).round(2)
    rows = zip(owners[near].tolist(), guesses.tolist(), moved.tolist(), rng.random(len(near)).tolist(), strict=True)
    results = [{"image_id": i, "category_id": c, "bbox": box, "score": round(score, 5)} for i, c, box, score in rows]
    (out / "results.json").write_text(json.dumps(results))


def run_python(*arguments: object, repeats: int = 1) -> Measured:
    return min((measure_command(sys.executable, *arguments) for _ in range(repeats)), key=lambda run: run.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--shrink", type=int, default=1, help="divide every count by this")
    parser.add_argument("--generate", action="store_true", help="only write the input")
    given = parser.parse_args()
    data, work = given.out / f"coco-{given.shrink}", given.out / f"work-{given.shrink}"
    if given.generate:
        return generate_datasets(data, given.shrink)
    if not (data / "results.json").exists():  # in a child, since children inherit this process's peak memory
        run_python(__file__, "--out", given.out, "--shrink", given.shrink, "--generate")
    shutil.rmtree(work, ignore_errors=True)
    train, val = (data / "annotations" / f"instances_{name}.json" for name in SIZES)
    rows = []

    def report_run(
        name: str, run: Measured, against: str = "", reference: Measured | None = None, less: float = 0
    ) -> None:
        ratio = (
            [f"{against}: {reference.seconds:.2f}", f"{(run.seconds - less) / reference.seconds:.2f}x"]
            if reference
            else ["", ""]
        )
        rows.append([name, f"{run.seconds:.2f}", f"{run.peak_mb:.0f}", *ratio])

    report_run(
        "`--help`",
        run_python("-m", "cucssod", "--help", repeats=3),
        "`import torch`",
        run_python("-c", "import torch", repeats=3),
    )
    loading = run_python("-c", f"import json, os; json.load(open({str(train)!r})); os._exit(0)")
    report_run(
        f"`split`, {train.stat().st_size / 1e6:.0f} MB", cucssod("split", train, "--out", work), "`json.load`", loading
    )

    def run_training(name: str, labeled: Path, unlabeled: Path, steps: int = 1) -> Measured:
        options = ["--val", "none", "--steps", steps, "--out", work / name, *TINY]
        return cucssod("train", "--labeled", labeled, "--unlabeled", unlabeled, *options)

    report_run("`check`", cucssod("check", train), "`json.load`", loading)

    few = cucssod("split", val, "--out", work, "--percent", 1).result["splits"][0]["labeled"]
    start_up = run_training("few", few, few).seconds
    fold = [work / f"instances_train2017.1@10{end}.json" for end in ("", "-unlabeled")]
    for name, files in {"the 10% fold": fold, "all labels and a bare folder": [train, data / "train2017"]}.items():
        label = f"`train --steps 1`, {name} (ratio less {start_up:.1f} s of start-up)"
        report_run(label, run_training(name, *files), "`json.load`", loading, start_up)

    for steps in (100, 1000):
        report_run(f"`train --steps {steps}`, the 10% fold", run_training(f"{steps} steps", *fold, steps))

    scored, reference = (
        cucssod("eval", data / "results.json", val),
        run_python("-c", PYCOCOTOOLS, data / "results.json", val),
    )
    np.testing.assert_allclose(scored.result["stats"], reference.result, atol=1e-9)
    report_run(f"`eval` of {scored.result['detections']:,} detections", scored, "pycocotools", reference)

    model = work / "few"
    report_run(f"`eval` of a model, {scored.result['images']:,} images", cucssod("eval", model, val))
    labeled = cucssod("pseudolabel", model, fold[1], "--out", work / "labels.json")
    report_run(f"`pseudolabel`, {labeled.result['images']:,} images", labeled)
    ranked = cucssod("uncertainty", model, fold[0], "--out", work / "review", "--min-score", 0.01)
    report_run(f"`uncertainty`, {ranked.result['images']:,} images and {ranked.result['boxes']:,} boxes", ranked)
    print_table(["Command", "Seconds", "Peak MB", "Reference, seconds", "Ratio"], rows)


if __name__ == "__main__":
    main()
