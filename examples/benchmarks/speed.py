"""cucssod against mmdetection 3.3 on equal work, on the CPU.

    python speed.py DATA --mmdetection PYTHON --out DIR

DATA holds labeled-10.json, unlabeled-10.json and val.json, and PYTHON is an interpreter that has mmdetection.
DIR keeps the starting models, so a second run only times.
"""

import argparse
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

from common import cucssod, measure_command, print_table

HERE = Path(__file__).parent
SIZE, PREDICTED_IMAGES = 320, 48
RATE = 1e-9  # so that a fresh model stays fresh and a trained one trained while they are timed
IMPORTS_MB = "import resource, timm; print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)"
MODELS = {
    "small": {"depth": 18, "width": 128, "rois": 128, "proposals": 300, "steps": 13, "training_steps": 500},
    "large": {"depth": 50, "width": 256, "rois": 512, "proposals": 1000, "steps": 5, "training_steps": 350},
}
# A short supervised run, after which the model yields pseudo-boxes.
TRAINING = {"optimizer.name": "adamw", "optimizer.rate": 2e-4, "optimizer.warmup": 0.1, "optimizer.decay": "cosine"}
TRAINING |= {"batch.labeled": 2, "model.roi.samples": 64, "model.rpn.train_candidates": 300}


def as_options(settings: dict) -> list[str]:
    return [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]


def run_cucssod_side(function: str, **arguments: object) -> dict:
    return measure_command(
        sys.executable, HERE / "cucssod_side.py", function, json.dumps(arguments, default=str)
    ).result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--mmdetection", metavar="PYTHON", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    given = parser.parse_args()
    data, out = given.data.resolve(), given.out.resolve()
    files = {name: data / f"{name}-10.json" for name in ("labeled", "unlabeled")}
    out.mkdir(parents=True, exist_ok=True)
    coco = json.loads((data / "val.json").read_text())
    ids = {image["id"] for image in coco["images"][:PREDICTED_IMAGES]}
    coco["images"] = coco["images"][:PREDICTED_IMAGES]
    coco["annotations"] = [box for box in coco["annotations"] if box["image_id"] in ids]
    (val := out / "val.json").write_text(json.dumps(coco))

    def run_mmdetection_side(**job: object):
        job = {"size": SIZE, "rate": RATE, "images": data, "val": val, **files, **job}
        return measure_command(given.mmdetection, HERE / "mmdetection_side.py", json.dumps(job, default=str))

    train = partial(cucssod, "train", "--labeled", files["labeled"], "--preset", "paper", "--device", "cpu")
    imports_mb = measure_command(sys.executable, "-c", IMPORTS_MB).result
    timings, memory, extras = [], [], []
    for name in given.models:
        shape = MODELS[name]
        settings = {
            "views.size": SIZE,
            "views.scale": [1, 1],
            "optimizer.rate": RATE,
            "model.backbone.name": f"resnet{shape['depth']}.tv_in1k",
            "model.pyramid.width": shape["width"],
            "model.roi.samples": shape["rois"],
            "model.rpn.proposals": shape["proposals"],
        }
        peaks = {precision: run_cucssod_side("measure_peak", precision=precision) for precision in ("auto", "fp32")}
        for state, steps, changes in [("fresh", 1, {}), ("trained", shape["training_steps"], TRAINING)]:
            start = out / f"{name}-{state}"
            train("--out", start, "--resume", "--steps", steps, *as_options(settings | changes))
            model = start / "model.safetensors"
            job = shape | run_cucssod_side("export_weights", model=model, out=start / "mmdetection.pth")
            peer = run_mmdetection_side(**job)
            work = run_cucssod_side("time_steps", model=model, settings=settings, rounds=shape["steps"], **files)
            for precision, peak in peaks.items():
                with tempfile.TemporaryDirectory() as run:
                    options = ["--unlabeled", files["unlabeled"], "--method", "soft-teacher", "--precision", precision]
                    timed = train(
                        *options, "--init", model, "--out", run, "--steps", shape["steps"], *as_options(settings)
                    )
                seconds, peer_seconds = timed.result["seconds_per_step"], peer.result["seconds_per_step"]
                row = [f"{name}, {state}", peak["precision"]]
                boxes = timed.result["pseudo_labels_used"] / 4 / shape["steps"]
                floor = f"{work['gflop'] / peak['gflops'] / seconds:.0%} ({work['gflop']:.0f} / {peak['gflops']:.0f})"
                timings.append(
                    [
                        *row,
                        f"{boxes:.1f}",
                        f"{peer_seconds:.2f}",
                        f"{seconds:.2f}",
                        f"{peer_seconds / seconds:.1f}x",
                        floor,
                    ]
                )
                used, peer_used = timed.peak_mb - imports_mb, peer.peak_mb - peer.result["imports_mb"]
                whole = [f"{peer.peak_mb:.0f}", f"{timed.peak_mb:.0f}", f"{timed.peak_mb / peer.peak_mb:.2f}x"]
                memory.append([*row, *whole, f"{peer_used:.0f}", f"{used:.0f}", f"{used / peer_used:.2f}x"])

        peer_rate = run_mmdetection_side(**job, results=out / "results.json").result["images_per_second"]
        speed = run_cucssod_side("time_inference", model=model, val=val, images=data, rounds=3)
        maps = [
            cucssod("eval", source, val, "--images", data).result["map"] for source in (out / "results.json", model)
        ]
        rates = [
            f"{peer_rate:.1f}",
            f"{speed['images_per_second']:.1f}",
            f"{speed['images_per_second'] / peer_rate:.1f}x",
        ]
        added = [f"{speed['pseudolabel_ratio']:.2f}x", f"{work['cuc_ratio'] - 1:+.0%}"]
        extras.append([name, *rates, " / ".join(f"{100 * value:.1f}" for value in maps), *added])

    print(f"{peak['threads']} threads; torch {peak['torch']} for cucssod, {peer.result['torch']} for mmdetection\n")
    first = ["Model", "Precision"]
    print_table(
        [*first, "Pseudo-boxes an image", "mmdetection, s", "cucssod, s", "Speed", "Share of peak (GFLOP / GFLOPS)"],
        timings,
    )
    print_table(
        [
            *first,
            "mmdetection, MB",
            "cucssod, MB",
            "Ratio",
            "mmdetection less imports",
            "cucssod less imports",
            "Ratio",
        ],
        memory,
    )
    header = ["mmdetection, images/s", "cucssod, images/s", "Speed", "mAP of each", "With uncertainties", "CUC's step"]
    print_table(["Model", *header], extras)


if __name__ == "__main__":
    main()
