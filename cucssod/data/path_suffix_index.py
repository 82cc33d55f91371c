"""Resolving a path from another machine to a local file, by its longest matching suffix."""

from collections.abc import Callable, Iterable

from cucssod.data.names import find_path_split, normalize_path, restore_uploaded_name


class PathSuffixIndex:
    """An index of files by every suffix of their path components, after `normalize`."""

    def __init__(self, paths: Iterable[str], normalize: Callable[[str], str] = normalize_path) -> None:
        self.normalize = normalize
        self.paths_by_suffix: dict[tuple[str, ...], list[str]] = {}
        self.parent_names: set[str] = set()  # the names of the directories that contain a file
        for path in paths:
            parts = tuple(normalize(path).split("/"))
            self.parent_names.update(parts[-2:-1])
            for start in range(len(parts)):
                self.paths_by_suffix.setdefault(parts[start:], []).append(path)

    def find_path(self, name: str, split: str = "") -> str:
        """Return the unique file with the longest common suffix, or "". `split` applies if `name` has none."""
        return self._match_suffix(name, split) or self._match_suffix(restore_uploaded_name(name), split)

    def _match_suffix(self, name: str, split: str) -> str:
        parts = tuple(self.normalize(name).split("/"))
        start = next((start for start in range(len(parts)) if parts[start:] in self.paths_by_suffix), None)
        # If the named parent directory exists here without the file, a file elsewhere is a different image.
        if start is None or (start == len(parts) - 1 > 0 and parts[-2] in self.parent_names):
            return ""
        candidates = self.paths_by_suffix[parts[start:]]
        if split := _get_nearest_split(name) or split:  # val/0001.jpg is not train/0001.jpg
            candidates = [path for path in candidates if _get_nearest_split(path) in ("", split)]
        return candidates[0] if len(candidates) == 1 else ""


def _get_nearest_split(path: str) -> str:
    return find_path_split("/".join(normalize_path(path).split("/")[-3:]))
