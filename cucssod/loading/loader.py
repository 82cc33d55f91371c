"""Batch loaders for training and prediction."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np
import torch

from cucssod.data.dataset import Dataset
from cucssod.data.images import ImageError
from cucssod.errors import RunError
from cucssod.loading.batch import AugmentedBatch
from cucssod.loading.buckets import plan_shape_buckets
from cucssod.loading.copy_paste import InstanceBank, Patch, paste_patches
from cucssod.loading.image_reader import ImageReader, prefetch_map
from cucssod.loading.sampling import CONSECUTIVE_TILE_COUNT, MAX_CHUNK_STEPS, TILED_CHUNK_STEPS, Sampler, create_rng
from cucssod.loading.settings import ViewSettings
from cucssod.loading.tiling import Tiles
from cucssod.loading.transforms import Augmenter, View, resize_view
from cucssod.structures import SIZE_DIVISIBILITY

log = logging.getLogger(__name__)
Batch = dict[str, AugmentedBatch]
MAX_CONSECUTIVE_UNREADABLE = 20
# A CPU is fastest while a batch fits in its caches. A GPU needs large batches for full utilization.
CPU_BATCH_PIXELS, GPU_BATCH_PIXELS = 500_000, 4_000_000
MakeView = Callable[[Augmenter, View], View]


@dataclass(frozen=True)
class DataSource:
    """A dataset that supplies `count` images per step over all processes, and the named views to create of each."""

    dataset: Dataset
    count: int
    views: Mapping[str, MakeView]
    is_paste_source: bool = False  # whether copy-paste samples objects from this dataset
    paste_into: str | None = None  # the name of the student's view, which receives pasted objects
    derived: Mapping[str, tuple[str, MakeView]] = field(default_factory=dict)  # views of other views, by name


class _DecodedImage(NamedTuple):
    image_index: int
    pixels: np.ndarray
    mask: np.ndarray | None
    patches: list[Patch]  # the objects to paste into the image


class TrainingBatches:
    def __init__(
        self,
        sources: Mapping[str, DataSource],
        settings: ViewSettings,
        device: torch.device,
        key: tuple[int, ...],
        rank: int = 0,
        world_size: int = 1,
        unreadable: set[str] | None = None,
    ) -> None:
        """Batches are a deterministic function of `key` (seed and stage), the step and `rank`.

        `unreadable` contains the paths of the unreadable files that were already logged.
        """
        self.sources, self.settings, self.device = sources, settings, device
        self.key, self.rank, self.world_size = key, rank, world_size
        # A chunk longer than an epoch would sort copies of one image into one step.
        epoch_steps = min(len(source.dataset) // source.count for source in sources.values())
        # The source images of a chunk's tiles are all in memory at once.
        self.chunk_steps = max(1, min(TILED_CHUNK_STEPS if settings.tile else MAX_CHUNK_STEPS, epoch_steps))
        self.samplers = {
            name: Sampler(
                source.dataset.sizes, source.count, self.chunk_steps, (*key, name), _get_source_indices(source.dataset)
            )
            for name, source in sources.items()
        }
        self.readers = {
            name: ImageReader(
                source.dataset,
                settings,
                max(1, settings.scale[1]),
                cached_image_count=2 + TILED_CHUNK_STEPS * source.count // CONSECUTIVE_TILE_COUNT,
                training=True,
            )
            for name, source in sources.items()
        }
        paste_readers = [self.readers[name] for name, source in sources.items() if source.is_paste_source]
        self.instance_bank = InstanceBank(*paste_readers) if paste_readers and settings.paste else None
        # On a CPU, padding costs more than a new shape. With a scale per image, batches have no typical sizes.
        has_buckets = settings.fixed_shapes and device.type != "cpu" and settings.scale_per == "batch"
        datasets = [source.dataset for source in sources.values() if source.paste_into]
        self.buckets = plan_shape_buckets(datasets, settings) if has_buckets and datasets else None
        self._unreadable = set() if unreadable is None else unreadable

    def get_image_indices(self, step: int) -> dict[str, list[int]]:
        """Return this rank's image indices per source. All use one position in the chunk, so aspect ratios agree."""
        chunk_index, offset = divmod(step, self.chunk_steps)
        position = create_rng(*self.key, "order", chunk_index).permutation(self.chunk_steps)[offset]
        return {
            name: np.split(sampler.sample_chunk(chunk_index)[position], self.world_size)[self.rank].tolist()
            for name, sampler in self.samplers.items()
        }

    def iter_from_step(self, first_step: int) -> Generator[Batch]:
        # Samplers have state, so they run in this thread and not in the workers.
        jobs = ((step, self.get_image_indices(step)) for step in count(first_step))
        for step, decoded in enumerate(
            prefetch_map(lambda job: self._read_step_images(*job), jobs, self.device), first_step
        ):
            factor = create_rng(*self.key, "scale", step).uniform(*self.settings.scale)
            batch = {}
            for name, source in self.sources.items():
                augmenter = Augmenter(self.settings, create_rng(*self.key, name, step, self.rank), factor)
                image_indices, pixels, masks, patches = zip(*decoded[name], strict=True)
                originals = [
                    self.readers[name].make_view(*image, self.device)
                    for image in zip(image_indices, pixels, strict=True)
                ]
                originals = [replace(view, mask=mask) for view, mask in zip(originals, masks, strict=True)]
                boxes = list(map(source.dataset.get_image_boxes, image_indices))
                regions = list(map(source.dataset.get_ignore_regions, image_indices))
                views_by_name = {"": originals}
                view_specs = {view_name: ("", make_view) for view_name, make_view in source.views.items()} | dict(
                    source.derived
                )
                for view_name, (parent_name, make_view) in view_specs.items():
                    views_by_name[view_name] = views = [
                        make_view(augmenter, view) for view in views_by_name[parent_name]
                    ]
                    if view_name == source.paste_into:
                        paste_into_view = partial(paste_patches, augmenter=augmenter)
                        views = list(map(paste_into_view, views, (item.xyxy for item in boxes), patches, strict=True))
                    batch[view_name] = AugmentedBatch(views, image_indices, boxes, regions)
                if source.paste_into:
                    batch[source.paste_into].upload_targets(self.buckets)
            yield batch

    def _read_step_images(self, step: int, indices_by_source: dict[str, list[int]]) -> dict[str, list[_DecodedImage]]:
        rng = create_rng(*self.key, "paste", step, self.rank)
        sample_patches = partial(self.instance_bank.sample_patches, rng, step) if self.instance_bank else list
        return {
            name: [
                _DecodedImage(*self._read_first_readable(self.readers[name], index), sample_patches())
                for index in image_indices
            ]
            for name, image_indices in indices_by_source.items()
        }

    def _read_first_readable(self, reader: ImageReader, first_index: int) -> tuple[int, np.ndarray, np.ndarray | None]:
        """Read image `first_index`, or the next readable one, so that one corrupt file does not abort a long run."""
        dataset = reader.dataset
        stride = math.ceil(len(dataset) / len(reader.source_dataset))  # skips the other tiles of the source image
        for attempt in range(MAX_CONSECUTIVE_UNREADABLE):
            image_index = (first_index + attempt * stride) % len(dataset)
            try:
                return (
                    image_index,
                    reader.read_pixels(image_index),
                    dataset.read_mask(image_index) if dataset.masks else None,
                )
            except ImageError as error:
                if dataset.paths[image_index] not in self._unreadable:
                    self._unreadable.add(dataset.paths[image_index])
                    log.warning(f"Skipped: {error}")
        raise RunError(
            f"{dataset.source}: {MAX_CONSECUTIVE_UNREADABLE} consecutive images are unreadable. "
            "Fix the files, then add --resume."
        )


def _get_source_indices(dataset: Dataset) -> np.ndarray | None:
    return dataset.source_indices if isinstance(dataset, Tiles) else None


def get_pixels_per_batch(device: torch.device) -> int:
    return CPU_BATCH_PIXELS if device.type == "cpu" else GPU_BATCH_PIXELS


def plan_prediction_batches(
    dataset: Dataset,
    image_indices: Iterable[int],
    settings: ViewSettings,
    pixels_per_batch: int,
    size_divisibility: int = SIZE_DIVISIBILITY,
) -> list[list[int]]:
    """Group `image_indices` into batches of equal padded size, so that no prediction depends on the other images."""
    indices_by_size = defaultdict(list)
    for image_index in image_indices:
        size = settings.get_resized_shape(*dataset.sizes[image_index].tolist())
        indices_by_size[tuple(math.ceil(side / size_divisibility) * size_divisibility for side in size)].append(
            image_index
        )
    jobs = []
    for (width, height), indices in indices_by_size.items():
        batch_size = max(1, min(32, pixels_per_batch // (width * height)))
        jobs += [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]
    return jobs


def iter_prediction_batches(
    dataset: Dataset,
    jobs: Iterable[list[int]],
    settings: ViewSettings,
    device: torch.device,
    on_unreadable: Callable[[int, ImageError], None],
) -> Generator[AugmentedBatch]:
    """Yield a batch with the resized, readable images of each of `jobs`."""
    reader = ImageReader(dataset, settings, 1.0, cached_image_count=4)

    def read_images(image_indices: list[int]) -> dict[int, np.ndarray]:
        decoded = {}
        for image_index in image_indices:
            try:
                decoded[image_index] = reader.read_pixels(image_index)
            except ImageError as error:
                on_unreadable(image_index, error)
        return decoded

    for decoded in filter(None, prefetch_map(read_images, jobs, device)):
        views = [reader.make_view(image_index, pixels, device) for image_index, pixels in decoded.items()]
        resized_views = [resize_view(view, settings.get_resized_shape(*view.original_size)) for view in views]
        yield AugmentedBatch(
            resized_views, list(decoded), list(map(dataset.get_image_boxes, decoded)) if len(dataset.boxes) else ()
        )
