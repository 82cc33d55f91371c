"""Sampling the images of each step. It is a pure function of the step, so resuming needs no replay."""

import zlib

import numpy as np

MAX_CHUNK_STEPS, TILED_CHUNK_STEPS = 16, 6
CONSECUTIVE_TILE_COUNT = 12  # tiles of one source image, which is decoded once for all of them


def create_rng(*key: int | str) -> np.random.Generator:
    """Return a random generator that is seeded by the integers and strings in `key`."""
    return np.random.default_rng([zlib.crc32(part.encode()) if isinstance(part, str) else part for part in key])


class Sampler:
    """Iterates over shuffled epochs of a dataset, and groups images of similar aspect ratio to reduce padding."""

    def __init__(
        self,
        sizes: np.ndarray,
        batch_size: int,
        chunk_steps: int,
        key: tuple[int | str, ...],
        source_indices: np.ndarray | None = None,
    ) -> None:
        """Sample `batch_size` images per step from those of `sizes` [N, 2], sorting `chunk_steps` steps together.

        For tiles, `source_indices` [N] has the index of each tile's source image.
        """
        widths, heights = sizes.T
        self.log_aspect_ratios: np.ndarray = np.log(widths / heights)
        self.batch_size, self.chunk_steps, self.key, self.source_indices = batch_size, chunk_steps, key, source_indices
        self._cached_epoch = (-1, np.empty(0, np.int64))

    def sample_chunk(self, chunk_index: int) -> np.ndarray:
        """Return the image indices [chunk_steps, batch_size] of a chunk, by ascending aspect ratio."""
        length = self.chunk_steps * self.batch_size
        epochs, positions = np.divmod(
            np.arange(chunk_index * length, (chunk_index + 1) * length), len(self.log_aspect_ratios)
        )
        parts = [self.get_epoch_order(epoch)[positions[epochs == epoch]] for epoch in np.unique(epochs).tolist()]
        image_indices = np.concatenate(parts)
        # Without noise, a small dataset would form the same batches in every epoch.
        noise = create_rng(*self.key, "noise", chunk_index).uniform(-0.1, 0.1, length)
        return image_indices[np.argsort(self.log_aspect_ratios[image_indices] + noise)].reshape(
            self.chunk_steps, self.batch_size
        )

    def get_epoch_order(self, epoch: int) -> np.ndarray:
        if self._cached_epoch[0] != epoch:
            rng = create_rng(*self.key, "epoch", epoch)
            order = rng.permutation(len(self.log_aspect_ratios))
            if self.source_indices is not None:
                order = order[np.argsort(self.source_indices[order], kind="stable")]
                run_keys = rng.permutation(len(order) // CONSECUTIVE_TILE_COUNT + 1).repeat(CONSECUTIVE_TILE_COUNT)[
                    : len(order)
                ]
                order = order[np.argsort(run_keys, kind="stable")]
            self._cached_epoch = (epoch, order)
        return self._cached_epoch[1]
