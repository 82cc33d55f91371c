"""Random masks, and writers for the layouts in which tools save them."""

import numpy as np
from PIL import Image

from cucssod.data.masks import IGNORE, get_voc_palette

NAMES = ["background", "road sign", "=1+1", "<b>é</b>"]
COLORS = [(0, 0, 0), (250, 50, 83), (51, 221, 255), (128, 128, 128)]


def generate_masks(seed, count=6, class_count=4, has_ignored_pixels=True):
    rng, masks = np.random.default_rng(seed), {}
    for index in range(count):
        cells = rng.permutation(np.arange(12) % class_count).reshape(3, 4).astype(np.uint8)
        mask = cells.repeat(rng.integers(8, 16), 0).repeat(rng.integers(8, 16), 1)
        mask[:2] = IGNORE if has_ignored_pixels else mask[:2]
        masks[f"photo {index}"] = mask
    return masks


def save_image(path, pixels, colors=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(pixels)
    if colors is not None:
        image.putpalette(np.asarray(colors, np.uint8).tobytes())
    image.save(path)


def save_pairs(root, masks, image="images/{}.jpg", mask="masks/{}.png", encode=lambda labels: labels, colors=None):
    for name, labels in masks.items():
        save_image(root / image.format(name), np.stack([labels * 50] * 3, -1))
        save_image(root / mask.format(name), encode(labels), colors)
    return root


def write_lines(path, lines, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", **{"encoding": "utf-8"} | options)
    return path


def encode_colors(labels):
    table = np.full((256, 3), (224, 224, 192), np.uint8)
    table[: len(COLORS)] = COLORS
    return table[labels]


def write_sibling_layout(root, masks):
    write_lines(root / "classes.txt", NAMES)
    return save_pairs(root, masks)


def write_mask_directory(root, masks):
    return write_sibling_layout(root, masks) / "masks"


def write_unimatch(root, masks):
    write_lines(root / "classes.txt", NAMES, encoding="utf-8-sig", newline="\r\n")
    save_pairs(root, masks, "JPEGImages/{}.jpg", "SegmentationClass/{}.png", colors=get_voc_palette())
    lines = [f"JPEGImages\\{name}.jpg SegmentationClass/{name}.png" for name in masks]
    return write_lines(root / "splits" / "92" / "labeled.txt", lines, encoding="utf-16")


def write_cvat(root, masks):
    lines = [f"{name}:{r},{g},{b}::" for name, (r, g, b) in zip(NAMES, COLORS, strict=True)]
    write_lines(root / "labelmap.txt", ["# label:color_rgb:parts:actions", *lines])
    write_lines(root / "ImageSets" / "Segmentation" / "default.txt", masks)
    save_pairs(root, masks, "JPEGImages/{}.jpg", "SegmentationObject/{}.png", lambda labels: labels // 2)
    return save_pairs(root, masks, "JPEGImages/{}.jpg", "SegmentationClass/{}.png", encode_colors)


def write_voc_list(root, masks):
    return write_cvat(root, masks) / "ImageSets" / "Segmentation" / "default.txt"


def write_color_palette(root, masks):
    """Write color masks as a PNG optimizer stores them: with a palette in its own order."""
    order = [2, 0, 3, 1]
    codes = np.full(256, 4, np.uint8)
    codes[order] = range(4)
    colors = [*(COLORS[label] for label in order), (224, 224, 192)]
    return save_pairs(
        write_cvat(root, masks), masks, "JPEGImages/{}.jpg", "SegmentationClass/{}.png", codes.__getitem__, colors
    )


def write_grey_palette(root, masks):
    write_lines(root / "classes.txt", NAMES)
    greys = [IGNORE, 3, 2, 1, 0]
    return save_pairs(root, masks, encode=lambda m: np.where(m == IGNORE, 0, 4 - m), colors=np.repeat(greys, 3))


def write_roboflow(root, masks):
    write_lines(
        root / "train" / "_classes.csv", ["Pixel Value, Class", *(f"{n}, {name}" for n, name in enumerate(NAMES))]
    )
    return save_pairs(root, masks, "train/{}.jpg", "train/{}_mask.png")


def write_mmsegmentation_rgb(root, masks):
    write_lines(root / "classes.txt", NAMES)
    return save_pairs(root, masks, "img_dir/train/{}.jpg", "ann_dir/train/{}.png", lambda m: np.stack([m] * 3, -1))


def write_16_bit_values(root, masks):
    write_lines(root / "classes.txt", [f"{1000 * label} {name}" for label, name in enumerate(NAMES)] + ["65535 void"])

    def encode_labels(labels):
        return np.where(labels == IGNORE, 65535, 1000 * labels.astype(int)).astype(np.uint16)

    return save_pairs(root, masks, "train_images/{}.tif", "train_masks/{}.png", encode_labels)


def write_camvid(root, masks):
    rows = [f"{name},{r},{g},{b}" for name, (r, g, b) in zip(NAMES, COLORS, strict=True)]
    write_lines(root / "class_dict.csv", ["name,r,g,b", *rows, "Void,224,224,192"])
    return save_pairs(root, masks, "train/{}.png", "trainannot/{}.png", encode_colors)


LAYOUTS = [
    write_sibling_layout, write_mask_directory, write_unimatch, write_cvat, write_voc_list, write_color_palette,
    write_grey_palette, write_roboflow, write_mmsegmentation_rgb, write_16_bit_values, write_camvid,
]  # fmt: skip
