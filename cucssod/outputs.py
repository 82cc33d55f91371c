"""Declaring, locking and checking the outputs of a job before it starts its work."""

import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import filelock

from cucssod.errors import InputError
from cucssod.files import (
    LOCK_SUFFIX,
    MANIFEST,
    check_replaceable_directory,
    check_writable_directory,
    fit_file_name,
    list_scratch_paths,
)
from cucssod.job import check_not_input, get_job, resolve_parent

SIGNATURE_SEARCH_BYTES = 2**20
# Regular expressions for the start of the files that the commands write.
PAGE_SIGNATURE = rb"cucssod</title>"
SPLIT_SIGNATURE = rb'"cucssod":\{[^{}]*"protocol":'
LABELS_SIGNATURE = rb'"cucssod":\{[^{}]*"model":|^\[\{"data":\{"image":"[^"]*"\},"predictions":'  # COCO or Label Studio


@dataclass(frozen=True)
class Outputs:
    files: Sequence[Path]
    directories: Sequence[Path] = ()  # each is replaced as a whole

    def acquire_locks(self) -> None:
        """Lock the outputs until the job ends. Raise InputError if one is in use or cannot be created."""
        for path in self.files:
            if path.is_dir():
                raise InputError(f"{path} is a directory, but a file is to be written there. Name a file.")
            check_writable_directory(path.parent, path.name)
            _acquire_lock(_get_lock_path(Path(resolve_parent(path))), path)
        for directory in self.directories:
            check_writable_directory(directory)
            _lock_replaced_directory(directory)

    def claim_paths(self, *, overwrite: bool) -> None:
        """Lock the outputs, and raise InputError for one that must not be replaced.

        Call it after the inputs are recorded, and before the work.
        """
        self.acquire_locks()
        for path in self.files:
            check_not_input(path)
        for directory in self.directories:
            check_replaceable_directory(directory, overwrite=overwrite)
        for path in self.files:
            if path.exists() and not overwrite:
                raise InputError(f"{path} already exists. Choose another --out, or add --overwrite.")


def declare_outputs(files: Sequence[Path] = (), directories: Sequence[Path] = (), signature: bytes = b"") -> Outputs:
    """Omit an earlier result at these paths from directory listings, so that it does not become an input.

    Call it on every rank, before the inputs are read. A directory is an earlier result if it has a manifest, and
    `files` are one if the start of the first matches the regular expression `signature`. If it does not match, that
    file belongs to any input directory that contains it, even if the job needs only the images there.
    """
    job = get_job()
    job.unlisted_paths.update(
        resolve_parent(directory) for directory in directories if (directory / MANIFEST).is_file()
    )
    if signature and files and files[0].is_file():
        # This bypasses `open_file`, which would record the file as an input.
        with suppress(OSError), files[0].open("rb") as file:
            if re.search(signature, head := file.read(SIGNATURE_SEARCH_BYTES)):
                job.unlisted_paths.update(map(resolve_parent, files))
            elif head:
                job.watched_paths.add(resolve_parent(files[0]))
    return Outputs(files, directories)


def lock_directory(directory: Path) -> bool:
    """Lock a directory whose files are written one by one, until the job ends. Return whether it was newly locked."""
    resolved = Path(os.path.realpath(directory))
    return _acquire_lock(resolved / LOCK_SUFFIX, directory)


def _get_lock_path(output: Path) -> Path:
    """Return a sibling of `output`, which persists when `output` is replaced."""
    return output.parent / fit_file_name(f".{output.name}", LOCK_SUFFIX)


def _lock_replaced_directory(directory: Path) -> None:
    resolved = Path(os.path.realpath(directory))
    if os.path.ismount(resolved) or (resolved.exists() and not os.access(resolved.parent, os.W_OK)):
        raise InputError(f"{directory} cannot be replaced as a whole. Choose a new directory inside it as --out.")
    if _acquire_lock(_get_lock_path(resolved), directory):
        for scratch_path in list_scratch_paths(resolved):  # left by a killed job
            shutil.rmtree(scratch_path, ignore_errors=True)
    for lock_path in resolved.rglob(f"*{LOCK_SUFFIX}"):
        _check_unlocked(lock_path, directory)


def _acquire_lock(lock_path: Path, output: Path) -> bool:
    """Hold `lock_path` until the job ends, and return whether this call acquired it.

    The kernel releases the lock when the process dies. On a file system without locks, the job runs unlocked.
    """
    job = get_job()
    if os.environ.get("RANK", "0") != "0" or str(lock_path) in job.lock_paths:  # rank 0 locks for all ranks
        return False
    # Callbacks run in reverse order: the lock file is deleted while it is held, and then its new parents if empty.
    for directory in reversed(lock_path.parents):
        if not directory.exists():
            job.exit_stack.callback(_try_remove, directory)
    lock = _try_lock(lock_path, output)
    if lock:
        job.exit_stack.callback(lock.release)
    job.exit_stack.callback(_try_remove, lock_path)
    job.lock_paths.add(str(lock_path))
    for directory in lock_path.parents:  # another job may be about to replace one of them
        _check_unlocked(_get_lock_path(directory), output)
    return lock is not None


def _check_unlocked(lock_path: Path, output: Path) -> None:
    if str(lock_path) not in get_job().lock_paths and lock_path.is_file() and (lock := _try_lock(lock_path, output)):
        _try_remove(lock_path)
        lock.release()


def _try_lock(lock_path: Path, output: Path) -> filelock.BaseFileLock | None:
    """Return the acquired lock, or None if the file system has no locks. Raise InputError if another job holds it."""
    # Other accounts must be able to open the file. A soft lock would outlive a process that dies on another host.
    lock = filelock.FileLock(lock_path, timeout=0, mode=0o666, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"{output} is in use by a job that is still running. Wait, or choose another --out.") from None
    except OSError:
        return None
    return lock


def _try_remove(path: Path) -> None:
    """Remove a file or an empty directory, if that is possible."""
    with suppress(OSError):
        (path.rmdir if path.is_dir() else path.unlink)()
