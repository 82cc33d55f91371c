"""Sampling the frames of videos into JPEG files, which training can read in any order."""

import logging
import os
import shutil
import time
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path

import filelock
import msgspec
import numpy as np
from PIL import Image

from cucssod.archives import get_file_stamp
from cucssod.data.dataset import Dataset
from cucssod.data.duplicates import compute_thumbnail, find_repeated_thumbnails, has_near_duplicate
from cucssod.data.formats.image_directory import build_image_dataset
from cucssod.data.frame_names import CACHE_VARIABLE, build_frame_name, get_cache_directory, get_cache_root
from cucssod.data.problems import Problem
from cucssod.data.video import VideoError, VideoReader
from cucssod.errors import InputError
from cucssod.files import fit_file_name
from cucssod.job import record_input

log = logging.getLogger(__name__)
SAMPLING_VERSION = 1  # a cache entry of another version is sampled again
SAMPLE_INTERVAL_MILLISECONDS = 500
RECENT_FRAME_COUNT = 16  # A sample is compared with these before it is written, and with all frames at the end.
JPEG_QUALITY = 95
MAX_UNUSED_SECONDS = 30 * 24 * 3600
INDEX_NAME = ".frames.json"


class _Index(msgspec.Struct):
    """The content of a cache entry. It is written last, so an entry without one is incomplete."""

    version: int
    stamp: tuple[int, int] | None  # of the video file
    frames: list[tuple[int, int]]  # the number and the milliseconds of each kept frame
    frame_count: int
    warning: str


def sample_videos(dataset: Dataset) -> Dataset:
    """Return the unlabelled `dataset` with the sampled frames of its videos appended to its images."""
    directory, names, problems = dataset.image_directories[0], list[str](), list(dataset.problems)
    cache_directory, frame_count = get_cache_directory(directory), 0
    for video_name, path in dataset.videos.items():
        record_input(path)
        try:
            index = _load_or_sample(path, cache_directory / video_name)
        except VideoError as error:
            if len(dataset.videos) == 1 and not len(dataset):
                raise
            problems.append(Problem("damaged video", path, None, str(error)))
            continue
        problems += [Problem("damaged video", path, None, index.warning)] if index.warning else []
        names += [build_frame_name(video_name, *frame) for frame in index.frames]
        frame_count += index.frame_count
    if not (names or len(dataset)):
        raise InputError(f"No video of {dataset.source} can be used. {problems[0].message}")
    _remove_unused_entries()
    log.info(
        f"{dataset.source}: using {len(names)} of {frame_count} video frames, sampled and without near-duplicates."
    )
    combined = build_image_dataset(dataset.source, directory, dataset.file_names + names)
    return replace(combined, image_directories=[directory, cache_directory], problems=problems, videos=dataset.videos)


def _load_or_sample(path: str, entry: Path) -> _Index:
    """Return the index of the cache `entry`. Of several processes, one samples the video while the others wait."""
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with _create_lock(entry):
            with suppress(FileNotFoundError, msgspec.DecodeError):
                index = msgspec.json.decode((entry / INDEX_NAME).read_bytes(), type=_Index)
                is_complete = all(_get_frame_path(entry, *frame).is_file() for frame in index.frames)
                if is_complete and (index.version, index.stamp) == (SAMPLING_VERSION, get_file_stamp(path)):
                    os.utime(entry / INDEX_NAME)
                    return index
            shutil.rmtree(entry, ignore_errors=True)
            index = _sample_video(path, entry)
            (entry / INDEX_NAME).write_bytes(msgspec.json.encode(index))
            return index
    except OSError as error:
        raise InputError(
            f"The frames of {path} cannot be stored in {get_cache_root()} ({error.strerror}). Free disk space, or "
            f"set {CACHE_VARIABLE} to another directory."
        ) from None


def _sample_video(path: str, entry: Path) -> _Index:
    """Write the first frame of each interval into `entry`, unless it is a near-duplicate of an earlier one."""
    reader, stamp, frames, last_interval = VideoReader(path), get_file_stamp(path), list[tuple[int, int]](), -1
    thumbnails: list[np.ndarray] = []
    for frame in reader.iterate_frames():
        if not frame.number:
            log.info(f"Sampling the frames of {path}.")
            entry.mkdir()
        if (interval := frame.milliseconds // SAMPLE_INTERVAL_MILLISECONDS) == last_interval:
            continue
        last_interval, image = interval, Image.fromarray(reader.convert_to_rgb(frame))
        thumbnail = compute_thumbnail(image)
        if not (thumbnails and has_near_duplicate(thumbnail, np.array(thumbnails[-RECENT_FRAME_COUNT:]))):
            thumbnails.append(thumbnail)
            frames.append((frame.number, frame.milliseconds))
            image.save(_get_frame_path(entry, *frames[-1]), "jpeg", quality=JPEG_QUALITY)
    is_repeated = find_repeated_thumbnails(np.array(thumbnails))
    for number, milliseconds in compress(frames, is_repeated):
        _get_frame_path(entry, number, milliseconds).unlink()
    return _Index(SAMPLING_VERSION, stamp, list(compress(frames, ~is_repeated)), reader.frame_count, reader.warning)


def _get_frame_path(entry: Path, number: int, milliseconds: int) -> Path:
    return entry.parent / build_frame_name(entry.name, number, milliseconds)


def _create_lock(entry: Path, timeout: float = -1) -> filelock.BaseFileLock:
    return filelock.FileLock(entry.with_name(fit_file_name(f".{entry.name}", ".lock")), timeout=timeout)


def _remove_unused_entries() -> None:
    for index_path in list(get_cache_root().rglob(INDEX_NAME)):
        with suppress(OSError):  # which includes the timeout of a lock
            if index_path.stat().st_mtime < time.time() - MAX_UNUSED_SECONDS:
                with _create_lock(index_path.parent, timeout=0):
                    shutil.rmtree(index_path.parent)
