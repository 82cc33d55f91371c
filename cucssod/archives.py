"""File access for paths that may point into a zip file, such as export.zip/train/a.jpg. Nothing is extracted."""

import io
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, NamedTuple

from cucssod.job import PathLike as PathLike
from cucssod.job import filter_listing, record_input

MAX_MEMBER_BYTES = 4 * 2**30
_ZIP_SUFFIX = re.compile(r"\.zip(?=[/\\]|$)", re.IGNORECASE)
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)


class _Archive:
    def __init__(self, path: str) -> None:
        try:
            # macOS writes UTF-8 names without setting the UTF-8 flag.
            self.file = zipfile.ZipFile(path, metadata_encoding="utf-8")
        except UnicodeDecodeError:
            raise OSError(
                None, "a member name is not UTF-8; unpack the zip file and pass its directory", path
            ) from None
        except _ZIP_ERRORS as error:
            raise OSError(None, f"{error}; download the zip file again, or unpack it yourself", path) from None
        self.byte_count = os.path.getsize(path)
        entries = ((member.filename.replace("\\", "/").removeprefix("./"), member) for member in self.file.infolist())
        self.members = {name: member for name, member in entries if not name.endswith("/")}
        self.directories = {""} | {name[: slash.start()] for name in self.members for slash in re.finditer("/", name)}


class _ArchivePath(NamedTuple):
    archive: _Archive
    name: str  # of a member or a directory in `archive`


@lru_cache(16)
def _open_archive(path: str, version: tuple[int, int]) -> _Archive:
    """Return the cached archive. `version` is part of the cache key, so that a modified file is reopened."""
    return _Archive(path)


def _split_archive_path(path: PathLike) -> _ArchivePath | None:
    """Return the zip file that `path` points into and the name within it, or None for an ordinary path."""
    if not _ZIP_SUFFIX.search(text := os.fspath(path)):
        return None
    text = os.path.abspath(text)
    for suffix in _ZIP_SUFFIX.finditer(text):
        if os.path.isfile(file := text[: suffix.end()]):
            record_input(file, status := os.stat(file))
            archive = _open_archive(file, (status.st_mtime_ns, status.st_size))
            return _ArchivePath(archive, text[suffix.end() + 1 :].replace("\\", "/"))
    return None


def is_archived(path: PathLike) -> bool:
    return _split_archive_path(path) is not None


def is_file(path: PathLike) -> bool:
    return zipped.name in zipped.archive.members if (zipped := _split_archive_path(path)) else os.path.isfile(path)


def is_dir(path: PathLike) -> bool:
    """Return whether `path` is a directory. A zip file counts as a directory."""
    return zipped.name in zipped.archive.directories if (zipped := _split_archive_path(path)) else os.path.isdir(path)


def _get_member(archive: _Archive, name: str, path: PathLike) -> zipfile.ZipInfo:
    if name not in archive.members:
        raise FileNotFoundError(2, "No such file in the zip file", os.fspath(path))
    return archive.members[name]


def get_file_size(path: PathLike) -> int:
    return _get_member(*zipped, path).file_size if (zipped := _split_archive_path(path)) else os.path.getsize(path)


def get_file_stamp(path: PathLike) -> tuple[int, int] | None:
    """Return a value that changes when the file is modified, or None if the file does not exist."""
    if zipped := _split_archive_path(path):
        return (member.file_size, member.CRC) if (member := zipped.archive.members.get(zipped.name)) else None
    return (os.path.getsize(path), os.stat(path).st_mtime_ns) if os.path.isfile(path) else None


def open_file(path: PathLike, limit: int = MAX_MEMBER_BYTES) -> IO[bytes]:
    """Open `path` for reading. A zip member is read into memory, and truncated to `limit` bytes."""
    if not is_archived(path):
        record_input(path)
        return open(path, "rb")
    with open_stream(path) as member:
        return io.BytesIO(member.read(limit))


@contextmanager
def open_stream(path: PathLike) -> Iterator[IO[bytes]]:
    """Open `path` for mostly sequential reading. A zip member is decompressed as it is read."""
    if not (zipped := _split_archive_path(path)):
        with open_file(path) as file:
            yield file
        return
    try:
        # A read allocates as many bytes as the entry declares.
        if (entry := _get_member(*zipped, path)).compress_size > zipped.archive.byte_count:
            raise zipfile.BadZipFile("an entry claims to be larger than the zip file")
        with zipped.archive.file.open(entry) as member:
            yield member
    except _ZIP_ERRORS as error:
        raise OSError(None, f"{error}; download the zip file again, or unpack it yourself", os.fspath(path)) from None


def list_files(directory: PathLike, *, deep: bool = True) -> list[str]:
    """Return the sorted relative paths of the files in `directory`, and in its subdirectories if `deep` is set.

    Hidden files, such as the `._` files that macOS writes, are omitted, as is output that the current job replaces.
    """
    if zipped := _split_archive_path(directory):
        prefix = f"{zipped.name}/".removeprefix("/")
        members = (name.removeprefix(prefix) for name in zipped.archive.members if name.startswith(prefix))
        return sorted(name for name in members if all(map(_is_visible, name.split("/"))) and (deep or "/" not in name))
    names, visited = [], set()
    for root, subdirectories, files in os.walk(directory, followlinks=True):
        if (resolved := os.path.realpath(root)) in visited:
            subdirectories.clear()
            continue
        visited.add(resolved)
        subdirectories[:] = sorted(filter(_is_visible, filter_listing(resolved, subdirectories))) if deep else []
        prefix = Path(root).relative_to(directory).as_posix() + "/"
        names += [(prefix + name).removeprefix("./") for name in filter_listing(resolved, files) if _is_visible(name)]
    return sorted(names)


def _is_visible(name: str) -> bool:
    return bool(name) and not name.startswith((".", "__MACOSX"))
