"""The files of a run directory."""

import json
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from cucssod.engine.pseudo_label_store import LabelStore
from cucssod.errors import InputError
from cucssod.files import (
    LARGE_FILE_BYTES,
    check_version,
    check_writable_directory,
    handle_write_errors,
    is_dangling_link,
    list_scratch_paths,
    open_atomic,
    read_text,
)
from cucssod.job import check_not_input, get_job, resolve_parent
from cucssod.outputs import lock_directory

FORMAT_VERSION = 2  # of state.pt, data.json, summary.json, metrics.jsonl and labels/


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.toml"
        self.data = path / "data.json"
        self.model = path / "model.safetensors"
        self.state = path / "state.pt"
        self.metrics = path / "metrics.jsonl"
        self.report = path / "report.html"
        self.sample_grid = path / "instances.png"
        self.labels = LabelStore(path / "labels")
        self.summary = path / "summary.json"  # written last, so it marks a finished run

    @property
    def files(self) -> list[Path]:
        return [
            self.config,
            self.data,
            self.model,
            self.state,
            self.metrics,
            self.report,
            self.sample_grid,
            self.summary,
        ]

    def contains_run(self) -> bool:
        return self.data.exists() and self.config.exists()

    def check_available(self, *, resume: bool) -> None:
        check_writable_directory(self.path)
        if self.contains_run():
            if not resume:
                raise InputError(
                    f"{self.path} holds another run. Choose another --out, or add --resume to continue it."
                )
            job = get_job()
            job.unlisted_paths.update(map(resolve_parent, self.files))
            # The model is left out: it is recorded as an input only if --init or --weights names it.
            job.updatable_paths.update(resolve_parent(file) for file in self.files if file != self.model)
            return
        # A run that was killed between its first two writes left only data.json, and may restart.
        for file in self.files:
            if file != self.data and file.exists():
                raise InputError(
                    f"{file} would be overwritten, and is not part of a complete run. Choose another --out."
                )
        if stale_shard := next(self.labels.directory.glob("*/*.npz"), None):
            raise InputError(f"{stale_shard} is left from another run. Choose another --out.")
        if self.data.exists():
            self.read_json(self.data)
            get_job().updatable_paths.add(resolve_parent(self.data))

    def claim_path(self) -> None:
        """Lock the directory until the job ends, and raise InputError if one of the run's files is an input."""
        is_newly_locked = lock_directory(self.path)
        for file in self.files:
            check_not_input(file)
            if is_dangling_link(file):
                file.unlink()
            for scratch_path in list_scratch_paths(file) if is_newly_locked else ():  # left by a killed run
                scratch_path.unlink()

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        self.claim_path()
        yield

    def read_json(self, file: Path) -> dict[str, Any]:
        try:
            content = dict(json.loads(read_text(file)))
            version = content["cucssod_format"]
        except KeyError, TypeError, ValueError:
            raise InputError(f"{file} is damaged, or not a cucssod run's. Choose another --out.") from None
        check_version(file, version, FORMAT_VERSION)
        return content

    def save_state(self, state: dict[str, Any]) -> None:
        with open_atomic(self.state) as file:
            torch.save({"format": FORMAT_VERSION, **state}, file)

    def load_state(self) -> dict[str, Any] | None:
        if not self.state.exists():
            return None
        try:
            state = torch.load(self.state, map_location="cpu", weights_only=True)
        except OSError, RuntimeError, EOFError, pickle.UnpicklingError:
            raise InputError(f"{self.state} is damaged. Restore it from a copy, or train into a new --out.") from None
        check_version(self.state, state.get("format"), FORMAT_VERSION)
        return state

    def append_metrics(self, row: dict[str, Any]) -> None:
        with handle_write_errors(self.metrics), self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def get_metrics_size(self) -> int:
        return self.metrics.stat().st_size if self.metrics.exists() else 0

    def truncate_metrics(self, byte_count: int) -> None:
        """Truncate the log to `byte_count`, which drops the rows of steps after the checkpoint."""
        with self.metrics.open("ab") as file:
            file.truncate(min(byte_count, self.get_metrics_size()))

    def read_metrics(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in read_text(self.metrics, LARGE_FILE_BYTES).splitlines()]
