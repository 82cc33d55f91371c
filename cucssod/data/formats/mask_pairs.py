"""Reading image-mask pairs into a dataset. Every mask is decoded, so that errors are reported before training."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cucssod.archives import is_file
from cucssod.data.dataset import Category, Dataset, build_class_regions
from cucssod.data.formats.image_directory import build_image_dataset
from cucssod.data.formats.label_map import complete_label_map, find_non_binary_mask, has_instance_ids
from cucssod.data.formats.pairs import Pair, get_relative_name
from cucssod.data.images import ImageError, ImageSizeError, check_size, read_size
from cucssod.data.masks import COLOR_OFFSET, IGNORE, LabelMap, Mask, decode_mask, describe_key
from cucssod.data.problems import Problem
from cucssod.errors import InputError


class _MaskScan(NamedTuple):
    size: tuple[int, int]
    pixel_counts: dict[int, int]  # per key
    palette_colors: dict[int, int]  # the color of each key, for a palette image


@dataclass(frozen=True)
class MaskReader:
    source: Path
    root: Path  # the base directory of the image names
    label_map: LabelMap = field(default_factory=dict)
    ignore_value: int | None = None
    needs_labels: bool = True  # false if only the images are needed

    def __call__(self, pairs: Sequence[Pair]) -> Dataset:
        if not self.needs_labels or not any(pair.labels for pair in pairs):
            return self._build_image_dataset([pair for pair in pairs if pair.image])
        problems = [
            Problem("unused labels", pair.labels, None, f"{pair.labels}: no image has its name, so it is left out.")
            for pair in pairs
            if not pair.image
        ]
        complete_pairs = [pair for pair in pairs if pair.image and pair.labels]
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as executor:
            outcomes = list(executor.map(self._scan_mask, complete_pairs))
        problems += [outcome for outcome in outcomes if isinstance(outcome, Problem)]
        scans = {pair: scan for pair, scan in zip(complete_pairs, outcomes, strict=True) if isinstance(scan, _MaskScan)}
        keys_per_mask = [set(scan.pixel_counts) - {self.ignore_value} for scan in scans.values()]
        if not self.label_map and has_instance_ids(keys_per_mask):
            raise InputError(
                f"{self.source}: every mask has the values from 1 to a count that varies, so they look like instance "
                "ids and not class ids. Give semantic masks. If the values are classes, name them in a classes.txt."
            )
        label_map = complete_label_map(self.label_map, keys_per_mask, self.ignore_value)
        problems += _find_palette_conflicts(scans)
        if (outlier_index := find_non_binary_mask(self.label_map, keys_per_mask)) is not None:
            problems.append(_describe_ambiguous_white(list(scans)[outlier_index].labels))
        names = list(dict.fromkeys(filter(None, label_map.values())))
        if len(names) > IGNORE:
            raise InputError(f"{self.source} has {len(names)} classes, and masks may have {IGNORE}. Merge some.")

        pixel_counts = np.zeros((len(scans), len(names)))
        for row, (pair, scan) in enumerate(scans.items()):
            if unknown := [key for key in scan.pixel_counts if key not in label_map]:
                problems.append(
                    Problem("invalid mask", pair.labels, None, self._describe_unknown_key(pair.labels, unknown[0]))
                )
            for key, count in scan.pixel_counts.items():
                if name := label_map.get(key):
                    pixel_counts[row, names.index(name)] += count
        sizes = np.array([scan.size for scan in scans.values()], np.int64).reshape(-1, 2)
        return replace(
            self._build_image_dataset(list(scans)),
            classes=[Category(*entry) for entry in enumerate(names)],
            sizes=sizes,
            boxes=build_class_regions(pixel_counts, sizes),
            masks=[Mask(pair.labels, label_map) for pair in scans],
            format="masks",
            label_files=[pair.labels for pair in scans],
            unannotated_images=[pair.image for pair in pairs if not pair.labels],
            problems=problems,
        )

    def _build_image_dataset(self, pairs: Sequence[Pair]) -> Dataset:
        return build_image_dataset(self.source, self.root, [get_relative_name(pair.image, self.root) for pair in pairs])

    def _scan_mask(self, pair: Pair) -> _MaskScan | Problem:
        try:
            codes, keys, counts, palette_colors = decode_mask(pair.labels, self.label_map)
        except ImageError as error:
            return Problem("unreadable labels", pair.labels, None, str(error))
        height, width = codes.shape
        try:
            if is_file(pair.image):
                check_size(pair.image, (width, height))
        except ImageSizeError:
            cause = f"{pair.labels} is {width} x {height}, but {pair.image} is " + "{} x {}".format(
                *read_size(pair.image)
            )
            return Problem("wrong size", pair.labels, None, f"{cause}. Give each mask the size of its image.")
        except ImageError:  # reported when the images are opened
            pass
        pixel_counts: dict[int, int] = {}
        for key, count in zip(keys[counts > 0].tolist(), counts[counts > 0].tolist(), strict=True):
            pixel_counts[key] = pixel_counts.get(key, 0) + count
        return _MaskScan(
            (width, height), pixel_counts, {key: palette_colors[key] for key in pixel_counts if palette_colors}
        )

    def _describe_unknown_key(self, path: str, key: int) -> str:
        if key >= COLOR_OFFSET:
            fix = "List each class in a labelmap.txt beside the data, one per line, as in road:128,64,128."
        else:
            fix = (
                "Name each class in a classes.txt beside the data, one per line from value 0, or with its value "
                f"first, as in 128 road. If it marks unlabelled pixels, add --ignore {key}."
            )
        return f"{path} has {describe_key(key)}, which is no class. {fix} Masks must be resized without smoothing."


def _describe_ambiguous_white(path: str) -> Problem:
    message = (
        f"Most masks have only the values 0 and 255, but {path} has others. If 255 marks unlabelled pixels, add "
        "--ignore 255. If it is the object, save that mask in pure black and white."
    )
    return Problem("invalid mask", path, None, message)


def _find_palette_conflicts(scans: dict[Pair, _MaskScan]) -> list[Problem]:
    """Report a value with different colors in two masks. A PNG optimizer gives each file its own palette."""
    first_occurrences: dict[int, tuple[int, str]] = {}
    for pair, scan in scans.items():
        for value, color in scan.palette_colors.items():
            if (earlier := first_occurrences.setdefault(value, (color, pair.labels)))[0] != color:
                message = (
                    f"{pair.labels} shows the value {value} in {describe_key(color)}, but {earlier[1]} in "
                    f"{describe_key(earlier[0])}. If colours are the classes, list them in a labelmap.txt beside the "
                    "data, as in road:128,64,128. Otherwise save all masks with one palette."
                )
                return [Problem("invalid mask", pair.labels, None, message)]
    return []
