"""Write the review page of 100,000 images with a million boxes, and time how long Chromium takes to open it.

    python review_page.py IMAGES --out DIR

The images of the directory IMAGES are repeated, and the boxes are random. It needs Playwright and Chromium.
"""

import argparse
import shutil
import time
from pathlib import Path

import numpy as np
from common import print_table
from playwright.sync_api import sync_playwright

from cucssod.data.dataset import Annotations, Category, Dataset
from cucssod.data.locate import locate_images
from cucssod.data.read import read_unlabeled
from cucssod.report.review_page import write_review_page

IMAGES, BOXES, CLASSES = 100_000, 1_000_000, 80


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    given, rng = parser.parse_args(), np.random.default_rng(0)
    source_images = locate_images(read_unlabeled(given.images))
    rows, image = np.arange(IMAGES) % len(source_images), rng.integers(IMAGES, size=BOXES)
    sizes, paths = source_images.sizes[rows], [source_images.paths[row] for row in rows]
    measures = {name: rng.random(BOXES) for name in ("score", "uncertainty", "box_uncertainty")}
    xywh = rng.uniform(0.1, 0.5, (BOXES, 4)) * np.tile(sizes[image], 2)
    boxes = Annotations.from_columns(image, rng.integers(CLASSES, size=BOXES), xywh, **measures)
    classes = [Category(number, f"class {number}") for number in range(CLASSES)]
    dataset = Dataset(given.images, classes, list(range(IMAGES)), paths, sizes, boxes, [], paths)
    write_review_page(file := given.out.absolute() / "review.html", dataset, np.arange(1000), None, None)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        started = time.perf_counter()
        page.goto(file.as_uri())
        page.wait_for_selector(".card img")
        page.screenshot()
        seconds = time.perf_counter() - started
    print_table(["MB", "Seconds to the first full screen"], [[f"{file.stat().st_size / 1e6:.1f}", f"{seconds:.2f}"]])


if __name__ == "__main__":
    main()
