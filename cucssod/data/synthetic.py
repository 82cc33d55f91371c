"""A synthetic dataset: colored shapes on cluttered backgrounds."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from cucssod.data.dataset import Annotations, Category, Dataset
from cucssod.data.masks import encode_mask
from cucssod.files import write_bytes

IMAGE_SIZE = 96
OVERSAMPLING = 3  # Pillow draws polygons without anti-aliasing
# Each shape's vertex count, and the relative radius of every second vertex.
SHAPES = {"disc": (40, 1.0), "triangle": (3, 1.0), "diamond": (4, 1.0), "star": (10, 0.45)}


def draw_dataset(image_directory: Path, count: int, seed: int, masks: Path | None = None) -> Dataset:
    """Draw `count` images into `image_directory`, and their masks (0 is background) into the directory `masks`."""
    image_directory.mkdir(parents=True)
    rng = np.random.default_rng(seed)
    names, parts = [f"{number:04}.jpg" for number in range(1, count + 1)], []
    for index, name in enumerate(names):
        image, mask, labels, boxes = _draw_scene(rng)
        if masks:
            write_bytes((masks / name).with_suffix(".png"), encode_mask(mask))
        image.save(image_directory / name, quality=92)
        parts.append(Annotations.from_columns([index] * len(labels), labels, boxes))
    classes = [Category(number, name) for number, name in enumerate(SHAPES, 1)]
    ids: list[int | str] = list(range(1, count + 1))
    return Dataset(
        image_directory,
        classes,
        ids,
        names,
        np.full((count, 2), IMAGE_SIZE),
        Annotations.concatenate(parts),
        [image_directory],
    )


def _draw_scene(rng: np.random.Generator) -> tuple[Image.Image, np.ndarray, list[int], list[list[float]]]:
    canvas_size = IMAGE_SIZE * OVERSAMPLING
    background = rng.uniform(40, 215, 3)
    patches = (background + rng.normal(0, 18, (4, 4, 3))).clip(0, 255).astype(np.uint8)
    image = Image.fromarray(patches).resize((canvas_size, canvas_size), Image.Resampling.BICUBIC)
    draw, mask = ImageDraw.Draw(image), Image.new("L", image.size)

    def sample_color() -> tuple[int, ...]:
        while np.abs((color := rng.integers(0, 256, 3)) - background).mean() < 55:
            pass
        return tuple(color.tolist())

    for _ in range(rng.integers(4)):
        draw.line(rng.uniform(0, canvas_size, 4).tolist(), sample_color(), OVERSAMPLING)
    labels, boxes, circles = [], [], list[tuple[np.ndarray, float]]()
    for _ in range(rng.integers(3, 8)):
        radius = rng.uniform(11, 22)
        center = rng.uniform(radius, IMAGE_SIZE - radius, 2)
        if any(np.linalg.norm(center - other_center) < radius + other_radius for other_center, other_radius in circles):
            continue
        label = int(rng.integers(len(SHAPES)))
        vertex_count, inner_radius = list(SHAPES.values())[label]
        angles = rng.normal(-np.pi / 2, 0.15) + 2 * np.pi * np.arange(vertex_count) / vertex_count
        radii = radius * np.where(np.arange(vertex_count) % 2, inner_radius, 1)
        points = center + radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
        draw.polygon(outline := (points * OVERSAMPLING).flatten().tolist(), sample_color())
        ImageDraw.Draw(mask).polygon(outline, label + 1)
        circles.append((center, radius))
        labels.append(label)
        boxes.append([*points.min(0), *np.ptp(points, axis=0)])
    return (
        image.reduce(OVERSAMPLING),
        np.asarray(mask.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.NEAREST)),
        labels,
        boxes,
    )
