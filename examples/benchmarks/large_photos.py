"""Train with default settings on drawn 4000 x 3000 photos with 20-pixel objects, and print AP50 and memory.

python large_photos.py --out DIR [--minutes 10] [--seed 0]
"""

import argparse
import json
from pathlib import Path

import numpy as np
from common import cucssod, print_table
from PIL import Image, ImageDraw

SIZE, SIDE = (4000, 3000), 20
CLASSES = ("pit", "crack", "blister")
COUNTS = {"labeled": 30, "unlabeled": 60, "val": 20}


def draw_large_image(rng: np.random.Generator) -> tuple[Image.Image, list[tuple[int, int, int]]]:
    """A mottled, grainy surface with scratches and stains, and the class and corner of each defect."""
    mottle = (rng.uniform(90, 170, 3) + rng.normal(0, 14, (30, 40, 1))).clip(0, 255).astype(np.uint8)
    source_image = Image.fromarray(mottle).resize(SIZE, Image.Resampling.BICUBIC)
    draw, defects = ImageDraw.Draw(source_image), []
    for _ in range(60):
        start, shade = rng.uniform(0, SIZE), tuple(rng.integers(40, 220, 3).tolist())
        draw.line([*start, *(start + rng.normal(0, 200, 2))], shade, 2)
        draw.ellipse([*(start := rng.uniform(0, SIZE)), *(start + rng.choice([5, 70]) * rng.uniform(1, 1.5, 2))], shade)
    for _ in range(rng.integers(3, 12)):
        label, (x, y) = int(rng.integers(len(CLASSES))), rng.integers(0, np.subtract(SIZE, SIDE)).tolist()
        corners, dark = [x, y, x + SIDE - 1, y + SIDE - 1], tuple(rng.integers(10, 60, 3).tolist())
        if label == 1:
            draw.line(corners, dark, 3)
            draw.line([x, y + SIDE - 1, x + SIDE - 1, y], dark, 3)
        else:
            draw.ellipse(corners, dark if label == 0 else None, dark, 3)
        defects.append((label, x, y))
    grain = np.tile(rng.integers(-8, 9, (500, 500, 1), np.int16), (6, 8, 1))
    return Image.fromarray((np.asarray(source_image) + grain).clip(0, 255).astype(np.uint8)), defects


def draw_set(directory: Path, count: int, rng: np.random.Generator) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    images, boxes = [], []
    for number in range(count):
        source_image, defects = draw_large_image(rng)
        source_image.save(directory / f"{number}.jpg", quality=90)
        images.append({"id": number, "file_name": f"{number}.jpg", "width": SIZE[0], "height": SIZE[1]})
        boxes += [{"image_id": number, "category_id": label, "bbox": [x, y, SIDE, SIDE]} for label, x, y in defects]
    categories = [{"id": label, "name": name} for label, name in enumerate(CLASSES)]
    directory.with_suffix(".json").write_text(
        json.dumps({"images": images, "annotations": boxes, "categories": categories})
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    data, run = given.out / f"data-{given.seed}", given.out / f"run-{given.seed}-{given.minutes:g}"
    for number, (name, count) in enumerate(COUNTS.items()):
        if not (data / f"{name}.json").exists():
            draw_set(data / name, count, np.random.default_rng([given.seed, number]))
    options = ["--labeled", data / "labeled.json", "--unlabeled", data / "unlabeled", "--minutes", given.minutes]
    trained = cucssod("train", *options, "--out", run)
    scored = cucssod("eval", run, data / "val.json")
    scores = [f"{100 * scored.result[key]:.1f}" for key in ("map_50", "map")]
    costs = [f"{trained.peak_mb:.0f}", f"{scored.seconds / COUNTS['val']:.1f}", f"{scored.peak_mb:.0f}"]
    header = ["Steps", "AP50", "mAP", "Peak MB of `train`", "Seconds a photo in `eval`", "Peak MB of `eval`"]
    print_table(header, [[trained.result["steps"], *scores, *costs]])


if __name__ == "__main__":
    main()
