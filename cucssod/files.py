"""Size-limited reads of input files, and atomic writes of output files and directories."""

import errno
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from cucssod.archives import PathLike as PathLike
from cucssod.archives import get_file_size, get_file_stamp, open_file
from cucssod.errors import InputError, RunError
from cucssod.job import check_not_input

Paths = PathLike | Sequence[PathLike]
SMALL_FILE_BYTES = 64 * 2**20  # settings, lists, and the labels of one image
LARGE_FILE_BYTES = 4 * 2**30  # the labels of a dataset; COCO's are a ninth of this
MAX_NESTING = 100
MAX_NAME_BYTES = 255
MANIFEST = ".cucssod-files"
LOCK_SUFFIX = ".cucssod-lock"
IGNORED_FILE_NAMES = {MANIFEST, ".DS_Store", "Thumbs.db"}


def as_paths(paths: Paths) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]


@contextmanager
def _handle_read_errors(path: PathLike) -> Iterator[None]:
    """Convert a failure to read `path` into InputError."""
    try:
        if "\0" in str(path):
            raise FileNotFoundError
        yield
    except FileNotFoundError, UnicodeError:
        raise InputError(f"{path}: no such file or directory. Check the path.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Give a readable file.") from None


def read_bytes(path: Path, limit: int = SMALL_FILE_BYTES) -> bytes:
    with _handle_read_errors(path):
        if (size := get_file_size(path)) > limit:
            raise InputError(
                f"{path} has {size / 2**20:,.1f} MB, and the limit for such a file is {limit // 2**20:,} MB. "
                "Check that it is the right file, or split it."
            )
        with open_file(path) as file:
            return file.read()


def read_head(path: PathLike, length: int) -> bytes:
    """Return the first `length` bytes without NUL bytes, so that ASCII text is searchable in a UTF-16 file too."""
    with _handle_read_errors(path), open_file(path, length) as file:
        return file.read(length).replace(b"\0", b"")


def read_lines(path: Path) -> list[str]:
    """Return the non-blank lines of `path`, stripped of surrounding whitespace."""
    return list(filter(None, map(str.strip, read_text(path).splitlines())))


def read_text(path: Path, limit: int = SMALL_FILE_BYTES) -> str:
    content = read_bytes(path, limit)
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path}: byte {error.start} is not UTF-8 text. Check that this is the right file, and save it as UTF-8."
        ) from None


@contextmanager
def handle_write_errors(path: Path) -> Iterator[None]:
    """Convert a failure to write `path` into RunError."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # torch.save raises RuntimeError while it handles the OSError.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise RunError(
            f"{path} could not be written ({cause.strerror}). What was saved before is intact. "
            "Free disk space or fix the disk, then repeat the command; `train` continues with --resume."
        ) from None


def fit_file_name(stem: str, suffix: str = "", max_bytes: int = MAX_NAME_BYTES) -> str:
    """Return `stem + suffix`. If that exceeds `max_bytes`, the end of `stem` is replaced by a digest of all of it."""
    if len(os.fsencode(stem + suffix)) <= max_bytes:
        return stem + suffix
    suffix = f"~{hashlib.sha256(os.fsencode(stem)).hexdigest()[:12]}{suffix}"
    return os.fsencode(stem)[: max_bytes - len(os.fsencode(suffix))].decode(errors="ignore") + suffix


def _get_scratch_prefix(path: Path) -> str:
    return fit_file_name(f".{path.name}", ".", max_bytes=100)


def _get_scratch_path(path: Path, state: str = "partial") -> Path:
    return path.with_name(f"{_get_scratch_prefix(path)}{os.getpid()}.{state}")


def list_scratch_paths(path: Path) -> list[Path]:
    """Return the scratch files and directories that any process has created for `path`."""
    pattern = re.compile(re.escape(_get_scratch_prefix(path)) + r"\d+\.(partial|old)")
    return [sibling for sibling in path.parent.glob(".*") if pattern.fullmatch(sibling.name)]


def is_dangling_link(path: PathLike) -> bool:
    return os.path.islink(path) and not os.path.exists(path)


def make_directory(directory: Path) -> None:
    """Create `directory` and its parents. For a dangling link among them, the link's target is created."""
    if not directory.is_dir():
        os.makedirs(os.path.realpath(directory), exist_ok=True)


@contextmanager
def open_atomic(path: Path) -> Iterator[IO[bytes]]:
    """Yield a scratch file that atomically replaces `path` when the block completes."""
    check_not_input(path)
    scratch = _get_scratch_path(path)
    with handle_write_errors(path):
        make_directory(path.parent)
        try:
            with scratch.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)


@contextmanager
def replace_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield a scratch directory that replaces `path` when the block completes. Claim `path` as an output first."""
    path = path.resolve()
    scratch, old = _get_scratch_path(path), _get_scratch_path(path, "old")
    with handle_write_errors(path):
        for stale_path in (scratch, old):
            shutil.rmtree(stale_path, ignore_errors=True)
        try:
            scratch.mkdir(parents=True)
            yield scratch
            write_json(scratch / MANIFEST, {name: get_file_stamp(scratch / name) for name in _list_content(scratch)})
            changed_file = _find_changed_file(path)
        except BaseException:
            shutil.rmtree(scratch, ignore_errors=True)
            raise
        if changed_file:
            raise RunError(f"{changed_file} was added or changed meanwhile, so the new output stays in {scratch}.")
        if path.exists():
            for link in list(filter(is_dangling_link, path.rglob("*"))):  # its target may be on an unmounted disk
                if not os.path.lexists(destination := scratch / link.relative_to(path)):
                    make_directory(destination.parent)
                    link.rename(destination)
            path.rename(old)
        scratch.rename(path)
        shutil.rmtree(old, ignore_errors=True)


def check_replaceable_directory(directory: Path, *, overwrite: bool) -> None:
    """Raise InputError unless `directory` is empty, or holds only unchanged output and `overwrite` is set."""
    if Path.cwd().is_relative_to(directory.resolve()):
        raise InputError(f"{directory} contains the working directory, and would be replaced. Choose another --out.")
    changed_file = _find_changed_file(directory)
    if not overwrite and _list_content(directory):
        raise InputError(f"{directory} is not empty. Choose another --out, or add --overwrite.")
    if changed_file:
        raise InputError(f"{changed_file} was added or changed since cucssod wrote there. Choose another --out.")


def remove_output(*paths: Path) -> None:
    """Remove earlier output at `paths`, which the current command has claimed but does not write."""
    for path in paths:
        if not path.is_dir():
            check_not_input(path)
            path.unlink(missing_ok=True)
        elif not (_find_changed_file(path) or path.is_symlink()):
            shutil.rmtree(path)


def _list_content(directory: Path) -> list[str]:
    """Return the sorted relative paths of the files and valid links below `directory`."""
    entries = (path for path in directory.rglob("*") if (path.exists() if path.is_symlink() else not path.is_dir()))
    names = {path.relative_to(directory).as_posix() for path in entries if not path.name.endswith(LOCK_SUFFIX)}
    return sorted(names - IGNORED_FILE_NAMES)


def _find_changed_file(directory: Path) -> Path | None:
    """Return the first file that differs from the manifest of `directory`. Raise InputError if it holds an input."""
    names = _list_content(directory)
    for name in names:
        check_not_input(directory / name)
    try:
        stamps = dict(json.loads((directory / MANIFEST).read_bytes()))
    except OSError, TypeError, ValueError:
        stamps = {}
    changed_names = (name for name in names if list(get_file_stamp(directory / name) or ()) != stamps.get(name))
    return next((directory / name for name in changed_names), None)


def write_bytes(path: Path, content: bytes) -> None:
    with open_atomic(path) as file:
        file.write(content)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=2, default=str) + "\n").encode())


def check_writable_directory(directory: Path, file_name: str = "") -> None:
    """Raise InputError unless `directory` can be created, and a file called `file_name` in it."""
    resolved = Path(os.path.realpath(directory))
    existing = next(path for path in (resolved, *resolved.parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise InputError(f"{existing} is a file, but --out needs a directory there. Choose another --out.")
    if not os.access(existing, os.W_OK):
        raise InputError(f"{existing}: this directory is not writable. Choose another --out.")
    for name in (*resolved.relative_to(existing).parts, file_name):
        try:
            os.lstat(existing / name)
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:
                raise InputError(f"The name {name} is too long for the file system. Choose a shorter --out.") from None


def check_version(path: Path, version: object, max_version: int) -> None:
    if not isinstance(version, int) or not 1 <= version <= max_version:
        raise InputError(
            f"{path} has format version {version!r}, but this cucssod reads up to version {max_version}. "
            "Upgrade cucssod."
        )
