"""Naming conventions of files and directories: image suffixes, image-label pairs and splits."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from cucssod.archives import is_dir

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".gif")
VIDEO_SUFFIXES = (
    ".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".wmv", ".asf", ".mpg", ".mpeg", ".flv", ".3gp", ".mts", ".m2ts",
    ".ts", ".ogv", ".mxf", ".h264", ".h265", ".hevc", ".mjpeg", ".mjpg",
)  # fmt: skip
IMAGE_DIRECTORIES = ("images", "jpegimages", "image", "imgs", "img")
LABEL_DIRECTORIES = ("labels", "annotations", "label")
IGNORE_CLASS = "__ignore__"  # LabelMe's label for a region that is neither object nor background
SPLITS = {"train": "train|training", "val": "val|valid|validation", "test": "test|testing"}


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_video(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)


def normalize_path(name: str) -> str:
    """Return `name` in a form that is equal for paths that Windows or macOS treat as the same."""
    return unicodedata.normalize("NFC", name.replace("\\", "/")).casefold()


def get_base_name(file_name: str) -> str:
    return file_name.replace("\\", "/").rpartition("/")[2]


def restore_uploaded_name(file_name: str) -> str:
    """Undo Label Studio's changes to `file_name`: URL quoting, and a prefix of eight hexadecimal digits."""
    return re.sub(
        r"(^|/)[0-9a-f]{8}(-|__)(?=[^/]+$)", r"\1", unquote(file_name.rpartition("?d=")[2]).replace("\\", "/")
    )


def normalize_class_name(name: object) -> str:
    return unicodedata.normalize("NFC", str(name).replace("\N{NO-BREAK SPACE}", " ").strip())


def parse_split_name(name: str) -> str:
    """Return train, val or test for a name such as valid, train2017, instances_val or obj_train_data; else ""."""
    for split, spellings in SPLITS.items():
        if re.fullmatch(
            rf"(instances_|annotations?_|obj_)?({spellings})\d*(_data|_annotations|_coco|_images|_labels)?",
            name.lower(),
        ):
            return split
    return ""


def find_path_split(relative_path: str) -> str:
    """Return the split that a directory of `relative_path` names, or ""."""
    return next(filter(None, map(parse_split_name, relative_path.split("/")[:-1])), "")


def has_same_split(parts: Sequence[str], suffix: Sequence[str]) -> bool:
    """Return whether `suffix` of the path components `parts` names the same split: test/images is not images."""
    split_parts = [part for part in parts if parse_split_name(part.removesuffix(".txt"))]
    return any(suffix) and (not split_parts or split_parts[-1] in suffix)


def get_pairing_key(path: str) -> str:
    """Return a key shared by an image and its label file, in one directory or in images/ and labels/."""
    *directories, name = normalize_path(path).split("/")
    components = (
        re.sub(r"_(images|labels|annotations)$", "", part)
        for part in directories
        if part not in IMAGE_DIRECTORIES + LABEL_DIRECTORIES
    )
    return "/".join([*components, name.rpartition(".")[0]])


def find_sibling_directories(directory: Path) -> list[Path]:
    """Return the sibling directory if it exists: train/labels for train/images, images/train for labels/train."""
    parts = directory.parts
    for index in reversed(range(len(parts))):
        if (name := parts[index].lower()) in IMAGE_DIRECTORIES + LABEL_DIRECTORIES:
            sibling_names = LABEL_DIRECTORIES if name in IMAGE_DIRECTORIES else (*IMAGE_DIRECTORIES, "JPEGImages")
            for spelling in (
                variant
                for sibling_name in sibling_names
                for variant in (sibling_name, sibling_name.title(), sibling_name.upper())
            ):
                if is_dir(sibling := Path(*parts[:index], spelling, *parts[index + 1 :])):
                    return [sibling]
            break
    return []
