"""The state of one command call: the files that it has read, and the locks that it holds.

The read functions record each file here, and the write and delete functions refuse the recorded files.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from cucssod.errors import InputError

PathLike = str | os.PathLike[str]
FileId = int | str


@dataclass(eq=False)
class Job:
    inputs: dict[FileId, str] = field(default_factory=dict)  # the path by which each file was read
    # The next four hold results of `resolve_parent`.
    updatable_paths: set[str] = field(default_factory=set)  # the job's own state, which it reads and then rewrites
    unlisted_paths: set[str] = field(default_factory=set)  # earlier output, which directory listings omit
    watched_paths: set[str] = field(default_factory=set)  # foreign files, which a listing records as inputs
    lock_paths: set[str] = field(default_factory=set)
    exit_stack: ExitStack = field(default_factory=ExitStack)


_current_job: ContextVar[Job | None] = ContextVar("current_job", default=None)
_active_jobs: set[Job] = set()


@contextmanager
def job_scope() -> Iterator[None]:
    """Run the block, or each call of the decorated function, as a job that is independent of all other jobs."""
    job = Job()
    token = _current_job.set(job)
    _active_jobs.add(job)
    try:
        with job.exit_stack:
            yield
    finally:
        _active_jobs.remove(job)
        _current_job.reset(token)


def get_job() -> Job:
    """Return the job of the calling thread, or an empty one outside `job_scope`."""
    return _current_job.get() or Job()


def _get_candidate_jobs() -> list[Job]:
    # A worker thread does not inherit context variables, so its file access counts for every active job.
    return [job] if (job := _current_job.get()) else list(_active_jobs)


def resolve_parent(path: PathLike) -> str:
    """Return the canonical path of a directory entry. A symbolic link in the last component is not followed."""
    parent, name = os.path.split(path)
    return os.path.normpath(os.path.join(os.path.realpath(parent), name))


def _get_file_id(path: PathLike, status: os.stat_result | None = None) -> FileId | None:
    """Return a value that all symbolic and hard links to a file share, or None if the file does not exist."""
    try:
        status = status or os.stat(path)
    except OSError, ValueError:
        return None
    # Some network file systems report inode 0 for every file.
    return status.st_dev << 128 | status.st_ino if status.st_ino else os.path.realpath(path)


def record_input(path: PathLike, status: os.stat_result | None = None) -> None:
    """Protect `path` until the job ends. Passing its `status` saves a system call."""
    if (jobs := _get_candidate_jobs()) and (file_id := _get_file_id(path, status)) is not None:
        for job in jobs:
            job.inputs.setdefault(file_id, os.fspath(path))


def record_inputs(paths: Iterable[PathLike]) -> None:
    """Protect files that the job reads later, or that a library opens for it."""
    for path in paths:
        record_input(path)


def filter_listing(directory: str, names: list[str]) -> list[str]:
    """Return the entry `names` of the resolved `directory` without the earlier output of the job."""
    job = get_job()
    record_inputs(path for path in job.watched_paths if os.path.dirname(path) == directory)
    unlisted_names = {name for parent, name in map(os.path.split, job.unlisted_paths) if parent == directory}
    return [name for name in names if name not in unlisted_names]


def check_not_input(path: PathLike) -> None:
    """Raise InputError if replacing or deleting `path` would affect a file that the job has recorded."""
    if (file_id := _get_file_id(path)) is None:
        return
    for job in _get_candidate_jobs():
        source = job.inputs.get(file_id)
        # The inode of a deleted input may have been reused, so the id of `source` is compared again.
        if source and _get_file_id(source) == file_id and resolve_parent(path) not in job.updatable_paths:
            alias = "" if os.path.abspath(source) == os.path.abspath(path) else f" (read as {source})"
            raise InputError(
                f"{path} is an input of this command{alias}, and inputs are never replaced or deleted. "
                "Choose another --out."
            )
