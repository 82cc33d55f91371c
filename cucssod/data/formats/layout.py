"""The detected format and splits of a dataset, and the options for reading it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cucssod.data.dataset import Dataset, TaskName


@dataclass(frozen=True)
class ReadOptions:
    """The user's options for reading a dataset, other than its path."""

    image_directories: Sequence[Path] = ()
    class_names: Sequence[str] = ()  # the classes to keep; also the names for labels that have none
    ignore_value: int | None = None  # the mask value of unlabeled pixels
    needs_labels: bool = True  # false if only the images are needed
    detects_masks: bool = True  # false if masks in a directory are not needed
    samples_videos: bool = True  # false if the caller decodes `Dataset.videos` itself
    task: TaskName | None = None  # with "segmentation", polygons and run lengths are read as masks


@dataclass(frozen=True)
class Layout:
    format: str
    splits: Mapping[str, Callable[[], Dataset]]  # lazy readers; "" is for the images without a split
    # Reads every image once, if the splits omit or share images. If None, the splits partition the dataset.
    whole: Callable[[], Dataset] | None = None


def group_by_split[T](
    items: Iterable[T], get_split: Callable[[T], str], read_items: Callable[[list[T]], Dataset]
) -> dict[str, Callable[[], Dataset]]:
    """Group `items` by split, and return a lazy reader for each split."""
    groups: dict[str, list[T]] = {}
    for item in items:
        groups.setdefault(get_split(item), []).append(item)
    return {name: partial(read_items, group) for name, group in groups.items()}
