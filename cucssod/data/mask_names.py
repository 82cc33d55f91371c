"""Classifying files as images or masks by name, and pairing them."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from cucssod.archives import is_file
from cucssod.data.masks import is_mask_like
from cucssod.data.names import IMAGE_DIRECTORIES, is_image, normalize_path
from cucssod.files import MANIFEST

LISTING = "masks.json"  # in a directory of predicted masks
DRAWING_DIRECTORY = re.compile(r"(.*/)?(drawn|heat-maps)/")
MASK_WORDS = re.compile(
    r"masks?|labels?|annotations?|annot|ann|gt|gtfine|groundtruth|truth|segs?|segmentations?|segmentationclass(aug|png)?"
    r"|semantics?"
)
IMAGE_WORDS = {*IMAGE_DIRECTORIES, "leftimg8bit", "imgsfine", "photos"}
NAME_SUFFIX = re.compile(r"(?:[_-][a-zA-Z]+)?\.\w+$")
STOP_WORDS = {"dir", "ground"}
MASK_SUFFIX = re.compile(r"[_.-](masks?|labels?|gt|seg|segmentation|gtfine_label(train)?ids)$")
CITYSCAPES_LABEL_IDS = re.compile(r"(?i)_gtfine_labelids\.\w+$")
# VOC, CVAT, labelme and Cityscapes write files with these names next to the semantic masks.
INSTANCE_MASK = re.compile(r"(?i)(^|/)segmentationobject\w*/|_gt(fine|coarse)_(instance(train)?ids|panoptic)\.")
VISUALIZATION = re.compile(r"(?i)(^|/)(segmentationclass|annotations)visualization/|_gtfine_color\.|_gtcoarse_\w+\.")
INSTANCE_WORD = re.compile(r"(?i)[_. -]?(?<![a-z])(instances?[_-]?(ids?|maps?)?|inst|panoptic)(?=masks?|[^a-z])")


@lru_cache(4096)
def parse_directory_name(directory: str) -> tuple[str, int, int]:
    """Return the remaining words, and the counts of mask and image words: train_masks gives ("train", 1, 0)."""
    words = re.split(r"[/_ -]+", re.sub(r"(?<=[a-z])annot\b", "_annot", normalize_path(directory)))
    mask_words, image_words = (
        [word for word in words if MASK_WORDS.fullmatch(word)],
        [word for word in words if word in IMAGE_WORDS],
    )
    return (
        " ".join(word for word in words if word and word not in (*mask_words, *image_words, *STOP_WORDS)),
        len(mask_words),
        len(image_words),
    )


def parse_image_path(name: str) -> tuple[tuple[str, str], int]:
    """Return the key that an image and its mask share, and the number of mask words in the path `name`."""
    directory, _, file_name = name.rpartition("/")
    remainder, mask_word_count, _ = parse_directory_name(directory)
    stem, suffix_count = MASK_SUFFIX.subn("", normalize_path(file_name).rpartition(".")[0].removesuffix("_leftimg8bit"))
    # a.jpg.png is a mask of a.jpg.
    return (remainder, re.sub(r"\.(jpe?g|png|tiff?|bmp)$", "", stem)), mask_word_count + suffix_count


def is_instance_mask(mask_path: str, image_path: str) -> bool:
    """Return whether the part of `mask_path` that differs from `image_path` names instances."""
    image_parts = image_path.split("/")
    distinct_path = "/".join(part for part in mask_path.split("/") if part not in image_parts)
    has_instance_word = INSTANCE_WORD.search(distinct_path) and not INSTANCE_WORD.search(image_parts[-1])
    return bool(INSTANCE_MASK.search(distinct_path) or has_instance_word)


def _is_auxiliary(name: str) -> bool:
    return bool(INSTANCE_MASK.search(name) or VISUALIZATION.search(name))


def group_masks_by_image(names: Iterable[str]) -> dict[str, list[str]]:
    """Map each image among the relative paths `names` to its semantic masks. Instance masks are excluded."""
    names = [name for name in names if not _is_auxiliary(name)]
    if any("_labeltrainids." in name.lower() for name in names):
        names = [name for name in names if not CITYSCAPES_LABEL_IDS.search(name)]
    groups = defaultdict(list)
    # The other files come first, so that an instance mask finds the group of its image.
    for name in sorted(names, key=lambda name: "inst" in name.lower() or "panoptic" in name.lower()):
        key, word_count = parse_image_path(name)
        plain_name, instance_word_count = INSTANCE_WORD.subn("", name)
        if not (instance_word_count and parse_image_path(plain_name)[0] in groups):
            groups[key].append((word_count, name))
    masks: dict[str, list[str]] = {}
    for group in groups.values():
        min_count = min(group)[0]
        masks |= {
            name: [mask for word_count, mask in group if word_count > min_count]
            for word_count, name in group
            if word_count == min_count
        }
    return masks


def remove_model_outputs(directory: Path, files: Sequence[str]) -> list[str]:
    """Return the relative paths `files` without predicted masks and a model's visualizations."""
    drawing_directories = {match[0] for match in map(DRAWING_DIRECTORY.match, files) if match}
    output_prefixes = tuple(name.removesuffix(LISTING) for name in files if name.endswith(f"/{LISTING}"))
    output_prefixes += tuple(name for name in drawing_directories if is_file(directory / name / MANIFEST))
    return [name for name in files if not name.startswith(output_prefixes)]


def select_source_images(directory: Path, files: Sequence[str]) -> list[str]:
    """Return the images among the relative paths `files`, excluding masks and a model's visualizations."""
    images = list(filter(is_image, remove_model_outputs(directory, files)))
    # wine_label.jpg may be a source image, so the content is checked, for one file per naming pattern.
    source_images, is_mask = group_masks_by_image(images), dict[object, bool]()

    def is_source_image(name: str) -> bool:
        if name in source_images or _is_auxiliary(name):
            return name in source_images
        if (pattern := (os.path.dirname(name), NAME_SUFFIX.findall(name)[0])) not in is_mask:
            is_mask[pattern] = "visualization" in name.lower() or is_mask_like(str(directory / name))
        return not is_mask[pattern]

    return list(filter(is_source_image, images))
