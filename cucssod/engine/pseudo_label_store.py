"""Storage for the outputs of label stages: one directory per stage, with one file per shard of images."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np

from cucssod.errors import InputError
from cucssod.files import open_atomic


@dataclass(frozen=True)
class LabelStore:
    directory: Path

    def get_shard_path(self, stage_name: str, shard_index: int) -> Path:
        return self.directory / stage_name / f"{shard_index:06}.npz"

    def save_shard(self, stage_name: str, shard_index: int, arrays: Mapping[str, Any]) -> None:
        with open_atomic(self.get_shard_path(stage_name, shard_index)) as file:
            np.savez_compressed(file, **arrays)

    def iter_shards(self, stage_name: str) -> Iterator[tuple[Path, Mapping[str, np.ndarray]]]:
        """Yield each shard's path and its arrays, which are loaded lazily."""
        paths = sorted((self.directory / stage_name).glob("*.npz"))
        for path in (self.get_shard_path(stage_name, shard_index) for shard_index in range(max(1, len(paths)))):
            if not _is_valid_archive(path):
                raise InputError(f"{path} is missing or damaged. Restore it from a copy, or train into a new --out.")
            with np.load(path) as arrays:
                yield path, arrays


def _is_valid_archive(path: Path) -> bool:
    try:
        with ZipFile(path) as archive:
            return archive.testzip() is None
    except OSError, BadZipFile, zlib.error, EOFError:
        return False
