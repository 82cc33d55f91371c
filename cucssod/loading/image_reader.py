"""Prefetching and decoding images in threads. Pillow releases the GIL, so no process is forked and no data copied."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from cachetools import LRUCache, cached
from PIL import Image

from cucssod.data.dataset import Dataset
from cucssod.data.images import read_image
from cucssod.loading.settings import ViewSettings
from cucssod.loading.tiling import Tiles
from cucssod.loading.transforms import View
from cucssod.ops.transfer import copy_to_device

MAX_CACHE_BYTES, SMALL_DATASET_BYTES = 600 * 2**20, 400 * 2**20


@dataclass(frozen=True, kw_only=True)
class InMemoryDataset(Dataset):
    pixels: list[np.ndarray]  # each [h, w, 3]


class ImageReader:
    """Reads a dataset's images at a resolution that suffices for views of up to `max_scale` times the base size."""

    def __init__(
        self,
        dataset: Dataset,
        settings: ViewSettings,
        max_scale: float,
        cached_image_count: int,
        training: bool = False,
    ) -> None:
        """Cache the last `cached_image_count` source images, because each has many tiles.

        A training set that fits in memory after downscaling is cached completely.
        """
        self.dataset, self.settings, self.max_scale, self.training = dataset, settings, max_scale, training
        self.source_dataset = dataset.source_dataset if isinstance(dataset, Tiles) else dataset
        max_image_bytes = 3 * int(self.source_dataset.sizes.prod(axis=1).max())
        downscaled_bytes = (
            self.estimate_decoded_bytes(self.source_dataset.sizes, np.arange(len(self.source_dataset)))
            if training
            else np.inf
        )
        self._caches_all = downscaled_bytes < min(SMALL_DATASET_BYTES, 3 * self.source_dataset.sizes.prod(axis=1).sum())
        capacity = (
            SMALL_DATASET_BYTES
            if self._caches_all
            else max(2 * max_image_bytes, min(cached_image_count * max_image_bytes, MAX_CACHE_BYTES))
        )
        cache: LRUCache = LRUCache(capacity, lambda pixels: pixels.nbytes)
        # Wrapping the bound method would form a reference cycle, which keeps the pixels until a garbage collection.
        decorator = cached(cache, key=lambda reader, source_index: source_index, condition=threading.Condition())
        self._read_cached_source_image = decorator(type(self).read_source_image)

    def estimate_decoded_bytes(self, sides: np.ndarray, source_indices: np.ndarray) -> float:
        """Return the maximum decoded size of regions with `sides` [N, 2] in the images `source_indices` [N]."""
        sizes, size_indices = np.unique(self.source_dataset.sizes, axis=0, return_inverse=True)
        scale = np.array(
            [self.settings.get_resize_scale(width, height, self.max_scale) for width, height in sizes.tolist()]
        )
        # A decoded image has up to twice the resolution that a view needs.
        return float(
            3 * (sides.prod(axis=1) * np.minimum(1, 2 * scale[size_indices.ravel()[source_indices]]) ** 2).sum()
        )

    def read_source_image(self, source_index: int) -> np.ndarray:
        if isinstance(self.source_dataset, InMemoryDataset):
            return self.source_dataset.pixels[source_index]
        width, height = self.source_dataset.sizes[source_index].tolist()
        scale = self.settings.get_resize_scale(width, height, self.max_scale)
        pixels = read_image(self.source_dataset.paths[source_index], (width, height), scale)
        # Only JPEG decodes at a reduced size. Other formats are downscaled here to save cache memory.
        if not self.training or (reduction := int(pixels.shape[1] / width / scale)) < 2:
            return pixels
        width, height = (max(1, side // reduction) for side in pixels.shape[1::-1])
        return np.array(Image.fromarray(pixels).resize((width, height), Image.Resampling.BOX))

    def read_pixels(self, image_index: int) -> np.ndarray:
        """Return the pixels [h, w, 3] of the dataset's image or tile `image_index`."""
        if not isinstance(tiles := self.dataset, Tiles):
            return (
                self._read_cached_source_image(self, image_index).copy()
                if self._caches_all
                else self.read_source_image(image_index)
            )
        source_image = self._read_cached_source_image(self, source_index := int(tiles.source_indices[image_index]))
        decode_scale = np.array(source_image.shape[1::-1]) / self.source_dataset.sizes[source_index]
        x, y = (tiles.corners[image_index] * decode_scale).astype(int)
        width, height = (tiles.sizes[image_index] * decode_scale).round().clip(min=1).astype(int)
        return source_image[y : y + height, x : x + width].copy()

    def make_view(self, image_index: int, pixels: np.ndarray, device: torch.device) -> View:
        width, height = self.dataset.sizes[image_index].tolist()
        return View.from_pixels(copy_to_device(pixels, device), (width, height))


def prefetch_map[Job, Result](
    function: Callable[[Job], Result], jobs: Iterable[Job], device: torch.device
) -> Generator[Result]:
    """Yield `function(job)` for each of `jobs` in order, computing a few results in advance in a thread pool."""
    core_count = os.cpu_count() or 1
    thread_count = min(8, max(1, core_count // 4) if device.type == "cpu" else core_count)
    with ThreadPoolExecutor(thread_count, "decode") as executor:
        pending: deque[Future[Result]] = deque()
        for job in jobs:
            pending.append(executor.submit(function, job))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
