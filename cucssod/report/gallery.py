"""Rendering of images with their boxes or masks."""

import math
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from PIL import Image, ImageColor, ImageDraw, ImageFont

from cucssod.data.dataset import Dataset
from cucssod.data.images import read_image
from cucssod.files import open_atomic
from cucssod.report.overlays import blend_overlay, colorize_mask

COLORS = ("#0072b2", "#d55e00", "#009e73", "#a0409a", "#7a5c00", "#c2185b", "#3f51b5", "#444444")
UNUSED_BOX_COLOR, MAX_NAME_LENGTH = "#b0b0b0", 60
CELL_SIDE, COLUMN_COUNT, GAP = 256, 4, 4
MIN_SIDE = 480  # smaller images are upscaled, so that the class names fit


def write_gallery(path: Path, dataset: Dataset) -> None:
    stride = CELL_SIDE + GAP
    row_count = math.ceil(len(dataset) / COLUMN_COUNT)
    grid = Image.new("RGB", (COLUMN_COUNT * stride - GAP, row_count * stride - GAP), "white")
    for index in range(len(dataset)):
        row, column = divmod(index, COLUMN_COUNT)
        grid.paste(draw_annotations(dataset, index, CELL_SIDE), (column * stride, row * stride))
    with open_atomic(path) as file:
        grid.save(file, format="png")


def write_drawing(path: Path, dataset: Dataset, index: int) -> None:
    longer_side = max(MIN_SIDE, int(dataset.sizes[index].max()))
    with open_atomic(path) as file:
        draw_annotations(dataset, index, longer_side).save(file, format="jpeg", quality=90)


def draw_annotations(dataset: Dataset, index: int, longer_side: int) -> Image.Image:
    size = dataset.sizes[index].tolist()
    scale = longer_side / max(size)
    image = Image.fromarray(read_image(dataset.paths[index], size, scale))
    image = image.resize((max(1, round(size[0] * scale)), max(1, round(size[1] * scale))))
    if dataset.masks:
        return blend_overlay(image, colorize_mask(dataset.read_mask(index)))
    return draw_boxes(image, dataset, index, scale)


def draw_boxes(image: Image.Image, dataset: Dataset, index: int, scale: float = 1) -> Image.Image:
    """Draw the boxes of the dataset's image `index` on `image`, which is `scale` times its size, and return that."""
    boxes, line_width = dataset.get_image_boxes(index)[::-1], max(2, max(image.size) // 600)  # the best is drawn last
    all_xyxy = (boxes.xyxy * scale).clip(-max(image.size), 2 * max(image.size)).tolist()
    for row, (xyxy, label, score) in enumerate(zip(all_xyxy, boxes.label, boxes.score, strict=True)):
        state = "(ignored)" if boxes.ignored[row] else "(crowd)" if boxes.crowd[row] else ""
        state = state if boxes.accepted[row] else "(rejected)"
        color = UNUSED_BOX_COLOR if state else COLORS[label % len(COLORS)]
        ImageDraw.Draw(image).rectangle(xyxy, outline=color, width=line_width)
        text = f"{dataset.classes[label].name[:MAX_NAME_LENGTH]} {'' if math.isnan(score) else f'{score:.2f}'} {state}"
        draw_caption(image, text, xyxy[0], xyxy[1] - get_text_height(image), color)
    return image


def get_text_height(image: Image.Image) -> int:
    return max(14, max(image.size) // 70)


def draw_caption(image: Image.Image, text: str, x: float, y: float, color: str) -> None:
    """Draw `text` on one line on `color`. Its top left corner (x, y) is shifted so that it stays inside `image`."""
    draw, text, height = ImageDraw.Draw(image), " ".join(text.split()), get_text_height(image)
    font = _load_font(height - 3)
    width = draw.textlength(text, font) + 4
    x, y = max(0, min(x, image.width - width)), max(0, y)
    draw.rectangle((x, y, x + width, y + height), fill=color)
    is_light = sum(ImageColor.getrgb(color)) > 3 * 150
    draw.text((x + 2, y), text, "black" if is_light else "white", font)


@cache
def _load_font(size: int) -> ImageFont.FreeTypeFont:
    """Return matplotlib's DejaVu Sans, since Pillow's default font has only Latin glyphs."""
    # Importing matplotlib is slow, and fails if MPLBACKEND names a backend that is not installed.
    path = distribution("matplotlib").locate_file("matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf")
    return ImageFont.truetype(str(path), size)
