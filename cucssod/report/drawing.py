"""Drawing predicted boxes and masks on a Pillow image."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw

from cucssod.data.masks import get_voc_palette
from cucssod.report.gallery import COLORS, MAX_NAME_LENGTH, draw_caption, get_text_height
from cucssod.report.overlays import blend_overlay, colorize_mask


def draw_boxes(
    image: Image.Image, xyxy: np.ndarray, labels: np.ndarray, names: Sequence[str], scores: np.ndarray
) -> Image.Image:
    """Return a copy of `image` with the boxes xyxy [N, 4], which are sorted by descending score."""
    image, line_width = image.copy(), max(2, max(image.size) // 600)
    for box, label, name, score in reversed(list(zip(xyxy.tolist(), labels, names, scores, strict=True))):
        color = COLORS[label % len(COLORS)]
        ImageDraw.Draw(image).rectangle(box, outline=color, width=line_width)
        draw_caption(image, f"{name[:MAX_NAME_LENGTH]} {score:.2f}", box[0], box[1] - get_text_height(image), color)
    return image


def draw_mask(image: Image.Image, mask: np.ndarray, names: Mapping[int, str]) -> Image.Image:
    """Return a copy of `image` with `mask` and a legend of `names`. Class 0 is transparent, and not in the legend."""
    image, palette = blend_overlay(image, colorize_mask(mask)), get_voc_palette()
    for row, label in enumerate(filter(None, names)):
        color = f"#{palette[label].tobytes().hex()}"
        draw_caption(image, names[label][:MAX_NAME_LENGTH], 0, row * get_text_height(image), color)
    return image
