"""Pairing images with their label files, for formats that have one label file per image."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cucssod.archives import list_files
from cucssod.data.formats.yolo_settings import PSEUDO_LABELS_KEY, has_yaml_key
from cucssod.data.names import LABEL_DIRECTORIES, find_path_split, find_sibling_directories, get_pairing_key, is_image
from cucssod.data.path_suffix_index import PathSuffixIndex
from cucssod.files import read_lines

LIST_COMMENT = re.compile(r"#(?!\S.*\.\w{3,4}$)")  # "#1.jpg" is a file name


@dataclass(frozen=True)
class Pair:
    """The absolute paths of an image and its label file. That of a missing file is ""."""

    image: str
    labels: str
    listed_as: str = ""  # the entry in the list file, if both files are missing

    @property
    def path(self) -> str:
        return self.image or self.labels


def list_files_with_siblings(root: Path) -> list[str]:
    """Return the absolute paths of the files in `root` and in its sibling images/ or labels/ directory."""
    directories = [root, *find_sibling_directories(root)]
    return sorted(
        {f"{directory.as_posix()}/{name}" for directory in directories for name in list_dataset_files(directory)}
    )


def list_dataset_files(directory: Path) -> list[str]:
    """Return the relative paths in `directory`, without a model's output that is stored next to other labels."""
    # Ultralytics writes its predictions, in the form of labels, under its working directory.
    names = [
        name for name in list_files(directory) if not re.search(r"(^|/)runs/(detect|segment|obb|pose|train|val)/", name)
    ]
    yaml_names = (name for name in names if name.endswith("/data.yaml"))
    outputs = tuple(
        name.removesuffix("data.yaml") for name in yaml_names if has_yaml_key(directory / name, PSEUDO_LABELS_KEY)
    )
    other_names = [name for name in names if not name.startswith(outputs)]
    return other_names if any(name.lower().endswith((".txt", ".xml", ".json")) for name in other_names) else names


def read_path_list(path: Path) -> list[str]:
    """Return the lines of a list of files, without blank lines and comments."""
    return [line for line in read_lines(path) if not LIST_COMMENT.match(line)]


def pair_files(files: Sequence[str], suffix: str, image_directories: Sequence[Path]) -> list[Pair]:
    """Pair images with the label files that end in `suffix`.

    A label file without an image at the conventional path is paired with the image that it matches unambiguously.
    """
    labels: dict[str, str] = {}
    label_files = sorted((path for path in files if path.lower().endswith(suffix)), key=_is_outside_label_directory)
    for path in label_files:
        labels.setdefault(get_pairing_key(path), path)
    label_by_image = {path: labels.get(get_pairing_key(path), "") for path in files if is_image(path)}
    if orphans := sorted(set(labels.values()) - set(label_by_image.values())):
        roots = [Path(os.path.abspath(directory)).as_posix() for directory in image_directories]
        external_images = [f"{root}/{name}" for root in roots for name in list_files(root) if is_image(name)]
        image_index = PathSuffixIndex({*label_by_image, *external_images}, get_pairing_key)
        candidates = {path: image_index.find_path(path) for path in orphans}
        match_counts = Counter(candidates.values())
        label_by_image |= {
            image: path
            for path, image in candidates.items()
            if image and match_counts[image] == 1 and not label_by_image.get(image)
        }
    unused = sorted(set(label_files) - set(label_by_image.values()))
    return [Pair(*pair) for pair in sorted(label_by_image.items())] + [Pair("", path) for path in unused]


def _is_outside_label_directory(path: str) -> bool:
    return not set(path.lower().split("/")[-3:-1]) & set(LABEL_DIRECTORIES)


def find_pair_split(pair: Pair, root: Path) -> str:
    return next(
        filter(None, (find_path_split(get_relative_name(path, root)) for path in (pair.labels, pair.image) if path)), ""
    )


def select_labeled_directories(pairs: Sequence[Pair]) -> list[Pair]:
    """Drop the directories without any label file. They contain plots or unlabeled images, not negative examples."""
    labeled_directories = {pair.path.rpartition("/")[0] for pair in pairs if pair.labels}
    return [pair for pair in pairs if pair.path.rpartition("/")[0] in labeled_directories]


def get_relative_name(path: str, root: Path) -> str:
    prefix = f"{root.as_posix()}/"
    if path.startswith(prefix) or Path(path).drive != root.drive:
        return path.removeprefix(prefix)
    return Path(os.path.relpath(path, root)).as_posix()
