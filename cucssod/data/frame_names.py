"""The names of a video's frames, and the cache directory that holds the sampled ones."""

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from cucssod.files import fit_file_name

CACHE_VARIABLE = "CUCSSOD_CACHE"
FRAME_NAME = re.compile(r"(?s)(.+)/[^/]*_frame([0-9]{6,12})_([0-9]{1,15})ms\.jpg")


def build_frame_name(video_name: str, index: int, milliseconds: int) -> str:
    """Return a name such as day1/gate.mp4/gate_frame000120_4000ms.jpg, in which the video is a directory."""
    suffix = f"_frame{index:06d}_{milliseconds}ms.jpg"
    return f"{video_name}/{fit_file_name(PurePosixPath(video_name).stem, suffix)}"


def describe_frame(file_name: str) -> dict[str, Any]:
    """Return the keys `video`, `frame` and `time` (seconds) for the name of a frame, and none for another name."""
    match = FRAME_NAME.fullmatch(file_name) if file_name.endswith("ms.jpg") else None
    if not match or build_frame_name(match[1], int(match[2]), int(match[3])) != file_name:
        return {}
    return {"video": match[1], "frame": int(match[2]), "time": int(match[3]) / 1000}


def get_cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "cucssod")
    return Path(os.path.realpath(Path(os.environ.get(CACHE_VARIABLE) or default, "video-frames")))


def get_cache_directory(directory: Path) -> Path:
    """Return the base directory of the frame names of the videos in `directory`. The cache mirrors absolute paths."""
    drive, path = os.path.splitdrive(os.path.realpath(directory))
    return get_cache_root().joinpath(re.sub(r"\W+", "_", drive), *Path(path).parts[1:])


def remove_cache_prefix(paths: Sequence[str]) -> list[str]:
    """Return `paths` with each cached frame moved below the path of its video."""
    prefix = f"{get_cache_root()}{os.sep}"
    return [path[len(prefix) - 1 :] if path.startswith(prefix) else path for path in paths]
