"""The completed chunks of an inference job, stored beside its output until that is written."""

import hashlib
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from cucssod.files import fit_file_name, open_atomic

Columns = dict[str, np.ndarray]  # arrays [N, ...], of which "image" holds the image index of each row


class PredictionCache:
    """A chunk's file name is a hash of everything that its result depends on, so a stale chunk is never loaded."""

    def __init__(self, output: Path, job_key: object) -> None:
        self.directory = output.with_name(fit_file_name(f".{output.name}", ".progress"))
        self.job_key = repr(job_key)

    def _get_path(self, key: object) -> Path:
        return self.directory / f"{hashlib.sha256(ascii((self.job_key, key)).encode()).hexdigest()[:32]}.npz"

    def load_chunk(self, key: object, files: list[Path]) -> Columns | None:
        """Restore the chunk's output `files` and return its columns, or return None if it is absent or damaged."""
        try:
            with np.load(self._get_path(key), allow_pickle=False) as archive:
                columns = dict(archive)
            contents = [columns.pop(f"arr_{index}") for index in range(len(files))]
        except OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile:
            return None
        for path, content in zip(files, contents, strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.tobytes())
        return columns

    def save_chunk(self, key: object, columns: Columns, files: list[Path]) -> None:
        """Store `columns` and the contents of `files` atomically."""
        with open_atomic(self._get_path(key)) as file:
            np.savez(file, *(np.fromfile(path, np.uint8) for path in files), allow_pickle=False, **columns)

    def clear_chunks(self) -> None:
        for file in (*self.directory.glob("*.npz"), *self.directory.glob(".*.partial")):
            file.unlink()
        with suppress(OSError):
            self.directory.rmdir()
