"""Detection of near-duplicate images: copies, resized or recompressed versions, and frames of a still scene.

Two images are near-duplicates if their files have the same bytes, or if their thumbnails have the same edges and
no region of one differs from the other. The second condition keeps apart the images of a fixed camera.
"""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Self

import numpy as np
from PIL import Image

from cucssod.archives import open_file
from cucssod.data.images import ImageError, read_image, read_size
from cucssod.data.names import get_base_name

THUMBNAIL_SIDE = 32
CHUNK_SIZE = 2048  # images on each side of one similarity matrix
CANDIDATE_COUNT = 3  # for each image and orientation; the most similar ones are verified
MIN_CANDIDATE_SIMILARITY, MIN_EDGE_SIMILARITY = 0.75, 0.8  # cosines of the gradients at 8 x 8 and at 16 x 16 pixels
# The largest local difference, in standard deviations of the thumbnail. Its limit rises with the median difference,
# because a shift or a tone curve changes all pixels and a moved object only some.
BASE_DIFFERENCE, DIFFERENCE_PER_MEDIAN, MAX_DIFFERENCE = 0.25, 5, 0.8
MAX_NOISE_LEVEL = 2  # in grey levels of a thumbnail
ROBOFLOW_COPY = re.compile(r"(.+)\.rf\.[0-9a-f]{32}\.\w+")  # the augmented copies of an image share the first part


@dataclass(frozen=True)
class Signatures:
    """The digests and thumbnails by which N images are compared."""

    digests: np.ndarray  # [N] uint64, of the file's bytes
    thumbnails: np.ndarray  # [N, 32, 32] uint8 grey levels; all 0 where there is none

    @classmethod
    def from_digests(cls, digests: Sequence[int] | np.ndarray = ()) -> Self:
        """Return signatures without thumbnails, which match only files with the same bytes."""
        return cls(np.asarray(digests, np.uint64), np.zeros((len(digests), THUMBNAIL_SIDE, THUMBNAIL_SIDE), np.uint8))

    def __len__(self) -> int:
        return len(self.digests)

    def __getitem__(self, indices: np.ndarray | slice) -> Self:
        return type(self)(self.digests[indices], self.thumbnails[indices])

    def __add__(self, other: Self) -> Self:
        digests = np.concatenate([self.digests, other.digests])
        return type(self)(digests, np.concatenate([self.thumbnails, other.thumbnails]))


def compute_signatures(paths: Sequence[str], *, with_thumbnails: bool = True) -> Signatures:
    """Read every image. A file that cannot be read matches only itself; it is reported where it is used."""
    signatures = Signatures.from_digests(np.zeros(len(paths)))

    def fill_signature(index: int) -> None:
        path = paths[index]
        digest = hashlib.sha256(os.fsencode(path))
        try:
            with open_file(path) as file:
                digest = hashlib.sha256(file.read())
            if with_thumbnails:
                signatures.thumbnails[index] = read_thumbnail(path, read_size(path))
        except OSError, ImageError:
            pass
        signatures.digests[index] = int.from_bytes(digest.digest()[:8])

    with ThreadPoolExecutor(min(16, os.process_cpu_count() or 1)) as executor:
        for _ in executor.map(fill_signature, range(len(paths)), buffersize=CHUNK_SIZE):
            pass
    return signatures


def read_thumbnail(path: str, size: Sequence[int]) -> np.ndarray:
    """Decode the image of `size` (width, height), and return its grey levels [32, 32]."""
    return compute_thumbnail(Image.fromarray(read_image(path, size, scale=2 * THUMBNAIL_SIDE / min(size))))


def compute_thumbnail(image: Image.Image) -> np.ndarray:
    return np.asarray(image.convert("L").resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR))


def has_near_duplicate(thumbnail: np.ndarray, references: np.ndarray) -> bool:
    """Return whether one of `references` [N, 32, 32] shows the same as `thumbnail`, which may have no edges."""
    if np.abs(references.astype(np.int16) - thumbnail).max(axis=(1, 2)).min() <= MAX_NOISE_LEVEL:
        return True
    return any(len(indices) for indices, _ in _find_similar_pairs(thumbnail[None], references, earlier_only=False))


def find_repeated_thumbnails(thumbnails: np.ndarray) -> np.ndarray:
    """Return [N] whether each of `thumbnails` [N, 32, 32] is a near-duplicate of an earlier one."""
    is_repeated = np.zeros(len(thumbnails), bool)
    for indices, _ in _find_similar_pairs(thumbnails, thumbnails, earlier_only=True):
        is_repeated[indices] = True
    return is_repeated


def match_signatures(queries: Signatures, references: Signatures) -> np.ndarray:
    """Return [N] whether each of `queries` is a near-duplicate of one of `references`."""
    is_matched = np.isin(queries.digests, references.digests)
    for query_indices, _ in _find_similar_pairs(queries.thumbnails, references.thumbnails, earlier_only=False):
        is_matched[query_indices] = True
    return is_matched


def find_duplicate_images(paths: Sequence[str], references: Signatures) -> np.ndarray:
    """Return [N] whether each image is a near-duplicate of one of `references`. Memory does not grow with N."""
    chunks = batched(paths if len(references) else (), 4 * CHUNK_SIZE, strict=False)
    compute = partial(compute_signatures, with_thumbnails=bool(references.thumbnails.any()))
    matches = [match_signatures(compute(chunk), references) for chunk in chunks]
    return np.concatenate(matches) if matches else np.zeros(len(paths), bool)


def group_duplicates(signatures: Signatures, paths: Sequence[str]) -> np.ndarray:
    """Return [N] the index of the first image of each image's group. Chains of near-duplicates form one group."""
    parents = list(range(len(signatures)))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    def merge_groups(*indices: int) -> None:
        first_root, last_root = sorted(map(find_root, indices))
        parents[last_root] = first_root

    first_indices: dict[int | str, int] = {}
    for index, (digest, path) in enumerate(zip(signatures.digests.tolist(), paths, strict=True)):
        merge_groups(index, first_indices.setdefault(digest, index))
        if copy := ROBOFLOW_COPY.fullmatch(get_base_name(path)):
            merge_groups(index, first_indices.setdefault(copy[1], index))
    for pairs in _find_similar_pairs(signatures.thumbnails, signatures.thumbnails, earlier_only=True):
        for pair in np.transpose(pairs).tolist():
            merge_groups(*pair)
    return np.array([find_root(index) for index in range(len(parents))], np.int64)


def _find_similar_pairs(
    queries: np.ndarray, references: np.ndarray, *, earlier_only: bool
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the indices of matching thumbnails. With `earlier_only`, a query is compared with lower indices only."""
    if not len(references):
        return
    starts = range(0, len(references), CHUNK_SIZE)
    descriptors = np.concatenate([_compute_gradients(references[start : start + CHUNK_SIZE], 8) for start in starts])
    chunk_size = max(1, min(CHUNK_SIZE, 4 * CHUNK_SIZE**2 // len(references)))
    for start in range(0, len(queries), chunk_size):
        chunk = queries[start : start + chunk_size]
        for thumbnails in (chunk, chunk[:, :, ::-1]):
            end = start + len(chunk) if earlier_only else len(references)
            similarities = _compute_gradients(thumbnails, 8) @ descriptors[:end].T
            if earlier_only:
                similarities[:, start:] = np.tril(similarities[:, start:], -1)
            rows = np.arange(len(chunk))
            for _ in range(CANDIDATE_COUNT):
                columns = similarities.argmax(1)
                is_candidate = similarities[np.arange(len(rows)), columns] > MIN_CANDIDATE_SIMILARITY
                if not is_candidate.any():
                    break
                rows, columns, similarities = rows[is_candidate], columns[is_candidate], similarities[is_candidate]
                similarities[np.arange(len(rows)), columns] = 0
                is_match = _verify_pairs(thumbnails[rows], references[columns])
                yield start + rows[is_match], columns[is_match]


def _compute_gradients(thumbnails: np.ndarray, side: int) -> np.ndarray:
    """Return [N, D] the differences of neighbouring pixels at `side` x `side`, with unit length or all 0."""
    count, factor = len(thumbnails), THUMBNAIL_SIDE // side
    pixels = thumbnails.reshape(count, side, factor, side, factor).mean((2, 4), np.float32)
    gradients = np.concatenate([np.diff(pixels, axis=axis).reshape(count, -1) for axis in (1, 2)], axis=1)
    lengths = np.linalg.norm(gradients, axis=1, keepdims=True)
    return gradients / lengths.clip(min=1e-3)


def _verify_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return [N] whether the thumbnails [N, 32, 32] of each pair show the same content."""
    similarities = np.vecdot(_compute_gradients(first, 16), _compute_gradients(second, 16))
    first, second = _standardize_thumbnails(first), _standardize_thumbnails(second)
    medians = np.median(np.abs(first - second), axis=(1, 2))
    limits = np.minimum(BASE_DIFFERENCE + DIFFERENCE_PER_MEDIAN * medians, MAX_DIFFERENCE)
    differences = np.maximum(_compute_local_difference(first, second), _compute_local_difference(second, first))
    return (similarities > MIN_EDGE_SIMILARITY) & (differences < limits)


def _standardize_thumbnails(thumbnails: np.ndarray) -> np.ndarray:
    centered = thumbnails - thumbnails.mean((1, 2), np.float32, keepdims=True)
    return centered / centered.std((1, 2), keepdims=True).clip(min=1)


def _compute_local_difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return [N] the most by which a pixel of `first` lies outside the range of the 3 x 3 pixels of `second` there."""
    inner_side = THUMBNAIL_SIDE - 2
    neighbors = np.stack([second[:, y : y + inner_side, x : x + inner_side] for y in range(3) for x in range(3)])
    inner = first[:, 1:-1, 1:-1]
    above, below = inner - neighbors.max(0), neighbors.min(0) - inner
    return np.maximum(above, below).max((1, 2))
