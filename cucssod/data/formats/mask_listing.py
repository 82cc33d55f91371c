"""The JSON list of images and their masks that `split`, `pseudolabel` and `predict` write."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from cucssod.data.dataset import Dataset
from cucssod.data.formats.coco import decode_json
from cucssod.data.formats.coco_writer import get_relative_path
from cucssod.data.formats.layout import ReadOptions
from cucssod.data.formats.mask_pairs import MaskReader
from cucssod.data.formats.pairs import Pair
from cucssod.data.frame_names import describe_frame
from cucssod.data.masks import COLOR_OFFSET, LabelMap
from cucssod.data.names import normalize_class_name
from cucssod.files import LARGE_FILE_BYTES, check_version, read_head, read_text

FORMAT_VERSION = 1
PAIRS_KEY = re.compile(rb'"pairs"\s*:\s*\[\s*\{\s*"(image|mask)"')


class _Stamp(msgspec.Struct):
    format: int
    model: dict[str, Any] | None = None


class _Pair(msgspec.Struct, gc=False):
    image: str  # relative to `image_folder`
    mask: str  # relative to the directory of the JSON file, as `image_folder` is


class _Listing(msgspec.Struct):
    cucssod: _Stamp
    image_folder: str
    values: dict[int, str | None]  # the class of each; None where it is ignored
    colors: dict[int, str | None]  # the same by 0xRRGGBB
    pairs: list[_Pair]


def is_listing(path: Path) -> bool:
    return bool(PAIRS_KEY.search(read_head(path, 2**20)))


def _decode_listing(path: Path) -> tuple[_Listing, LabelMap]:
    listing = decode_json(path, read_text(path, LARGE_FILE_BYTES), _Listing, "a mask list's")
    check_version(path, listing.cucssod.format, FORMAT_VERSION)
    label_map = listing.values | {COLOR_OFFSET + color % 2**24: name for color, name in listing.colors.items()}
    return listing, {key: name and normalize_class_name(name) for key, name in label_map.items()}


def read_listing_metadata(path: Path) -> tuple[LabelMap, bool]:
    """Return the label map of the listed masks, and whether a model predicted them."""
    listing, label_map = _decode_listing(path)
    return label_map, listing.cucssod.model is not None


def read_listing(path: Path, options: ReadOptions) -> Dataset:
    listing, label_map = _decode_listing(path)
    base_directory = path.resolve().parent
    root = Path(os.path.normpath(base_directory / listing.image_folder))
    pairs = [Pair((root / pair.image).as_posix(), (base_directory / pair.mask).as_posix()) for pair in listing.pairs]
    # The list has its own ignore value. That of other data may be a class here.
    dataset = MaskReader(path, root, label_map, needs_labels=options.needs_labels)(pairs)
    return replace(dataset, pseudo_labeled=listing.cucssod.model is not None)


def encode_listing(dataset: Dataset, path: Path, **provenance: Any) -> bytes:
    """Return the content of a listing at `path`. The masks of `dataset` must share one label map."""
    base_directory, label_map = path.parent.resolve(), dataset.masks[0].label_map
    if dataset.pseudo_labeled:  # a split of pseudo-labels is still a model's output
        provenance.setdefault("model", {})
    return msgspec.json.encode(
        {
            "cucssod": {"format": FORMAT_VERSION, **provenance},
            "image_folder": get_relative_path(dataset.image_directories[0], base_directory),
            "values": {key: name for key, name in label_map.items() if key < COLOR_OFFSET},
            "colors": {key - COLOR_OFFSET: name for key, name in label_map.items() if key >= COLOR_OFFSET},
            "pairs": [
                {"image": name, "mask": get_relative_path(Path(mask.path), base_directory)} | describe_frame(name)
                for name, mask in zip(dataset.file_names, dataset.masks, strict=True)
            ],
        }
    )
