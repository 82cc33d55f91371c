"""Drawing a sample of a dataset's labels, for `check --out`."""

import math
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image, ImageDraw

from cucssod.data.dataset import Dataset
from cucssod.data.masks import IGNORE, get_voc_palette
from cucssod.data.names import get_base_name
from cucssod.files import fit_file_name, open_atomic, replace_directory_atomically
from cucssod.report.gallery import _load_font, draw_annotations, draw_caption, get_text_height

SAMPLE_SIZE, COLUMN_COUNT = 24, 4
MIN_SIDE, MAX_SIDE, CELL_SIDE, GAP, CAPTION_HEIGHT = 640, 2048, 480, 8, 20
OVERVIEW_NAME, DRAWING_DIRECTORY = "labels.jpg", "drawn"
OVERVIEW_SIGNATURE = b"cucssod label sample"


def write_label_sample(output_directory: Path, parts: Sequence[Dataset]) -> None:
    """Draw a sample of the images of `parts`, which must be readable: each by itself, and all in an overview."""
    cells, captions = [], []
    with replace_directory_atomically(output_directory / DRAWING_DIRECTORY) as directory:
        for number, (part_index, image_index) in enumerate(select_sample(parts), 1):
            part = parts[part_index]
            name = get_base_name(part.file_names[image_index])
            side = int(np.clip(part.sizes[image_index].max(), MIN_SIDE, MAX_SIDE))
            path = directory / fit_file_name(f"{number:02d}-{PurePosixPath(name).stem}", ".jpg")
            _draw_labels(part, image_index, side).save(path, "jpeg", quality=90)
            cells.append(_draw_labels(part, image_index, CELL_SIDE))
            captions.append(f"{number:02d}  {name}")
    with open_atomic(output_directory / OVERVIEW_NAME) as file:
        _build_grid(cells, captions).save(file, "jpeg", quality=90, comment=OVERVIEW_SIGNATURE)


def select_sample(parts: Sequence[Dataset]) -> list[tuple[int, int]]:
    """Return (part, image) indices: an image of each part, then of each missing class from the rarest, then others."""
    rng = np.random.default_rng(0)
    starts = np.cumsum([0, *map(len, parts)])
    names = np.concatenate([np.array(part.class_names, object)[part.boxes.label] for part in parts]).astype(str)
    _, labels, counts = np.unique(names, return_inverse=True, return_counts=True)
    images = np.concatenate([start + part.boxes.image for start, part in zip(starts, parts, strict=False)])
    selected = [int(start + rng.integers(len(part))) for start, part in zip(starts, parts, strict=False) if len(part)]
    is_missing = np.ones(len(counts), bool)
    while len(selected) < SAMPLE_SIZE:
        is_missing[labels[np.isin(images, selected)]] = False
        if not is_missing.any():
            break
        selected.append(int(rng.choice(images[labels == np.where(is_missing, counts, np.inf).argmin()])))
    selected += rng.permutation(starts[-1])[: 2 * SAMPLE_SIZE].tolist()
    indices = sorted(list(dict.fromkeys(selected))[:SAMPLE_SIZE])
    part_indices = (np.searchsorted(starts, indices, side="right") - 1).tolist()
    return [(part, index - int(starts[part])) for part, index in zip(part_indices, indices, strict=True)]


def _draw_labels(dataset: Dataset, image_index: int, longer_side: int) -> Image.Image:
    """Return the image with its boxes, or with its mask and a legend."""
    image = draw_annotations(dataset, image_index, longer_side)
    if dataset.masks:
        names, height = dict(enumerate(dataset.class_names)) | {IGNORE: "ignored"}, get_text_height(image)
        values = np.flatnonzero(np.bincount(dataset.read_mask(image_index).ravel())).tolist()
        for row, value in enumerate(values):
            color = "#" + get_voc_palette()[value].tobytes().hex()
            draw_caption(image, names[value] + " (no colour)" * (value == 0), 0, row * (height + 1), color)
    return image


def _build_grid(cells: Sequence[Image.Image], captions: Sequence[str]) -> Image.Image:
    column_count = min(COLUMN_COUNT, len(cells))
    x_stride = max(CELL_SIDE // 2, *(cell.width for cell in cells)) + GAP
    y_stride = max(cell.height for cell in cells) + CAPTION_HEIGHT + GAP
    size = (column_count * x_stride + GAP, math.ceil(len(cells) / column_count) * y_stride + GAP)
    grid, font = Image.new("RGB", size, "white"), _load_font(CAPTION_HEIGHT - 7)
    for index, (cell, caption) in enumerate(zip(cells, captions, strict=True)):
        x, y = GAP + index % column_count * x_stride, GAP + index // column_count * y_stride
        caption = " ".join(caption.split())
        while font.getlength(caption) > x_stride - GAP:
            caption = caption[:-2] + "\N{HORIZONTAL ELLIPSIS}"
        ImageDraw.Draw(grid).text((x, y), caption, "black", font)
        grid.paste(cell, (x, y + CAPTION_HEIGHT))
    return grid
