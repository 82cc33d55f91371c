"""Running a segmenter over a dataset in one process."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor

from cucssod.data.dataset import Dataset
from cucssod.data.images import ImageError
from cucssod.data.masks import IGNORE
from cucssod.loading.crop_settings import CropSettings
from cucssod.loading.loader import get_pixels_per_batch, iter_prediction_batches, plan_prediction_batches
from cucssod.models.decoders import resize_bilinear
from cucssod.models.segmenter import Segmenter
from cucssod.models.settings import DropoutSettings
from cucssod.settings import ConfigModel, Fraction

WINDOW_STEP = 2 / 3  # the stride, as a fraction of the window's side
MAX_UPSAMPLED_VALUES = 2**25  # bounds the memory for the probabilities of a large image


class PixelThresholds(ConfigModel):
    """The thresholds that select pseudo-labelled pixels. They are stored with the model."""

    min_confidence: Fraction = 0.95
    max_uncertainty: float = 1
    dropout: DropoutSettings = DropoutSettings()


@dataclass(frozen=True)
class SegmentationPrediction:
    """The prediction for one image, at its original resolution."""

    row: int
    labels: np.ndarray  # [h, w] uint8
    confidence: np.ndarray  # [h, w] the probability of that label
    uncertainty: np.ndarray  # [h, w] CUC, or a single 0 where it was not measured

    def get_accepted_labels(self, rule: PixelThresholds) -> np.ndarray:
        """Return `labels`, with IGNORE at the pixels that `rule` rejects."""
        is_accepted = (self.confidence >= rule.min_confidence) & (self.uncertainty < rule.max_uncertainty)
        return np.where(is_accepted, self.labels, np.uint8(IGNORE))


@torch.no_grad()
def predict_masks(
    model: Segmenter,
    dataset: Dataset,
    views: CropSettings,
    indices: Sequence[int],
    on_unreadable: Callable[[int, ImageError], None],
    dropout: DropoutSettings | None = None,
    reseed: Callable[[], None] = lambda: None,
) -> Iterator[SegmentationPrediction]:
    """Yield the prediction for each image at `indices`, in any order.

    With `dropout`, uncertainty is estimated, and `reseed` runs before each batch's random draws.
    """
    device, loading = model.backbone.mean.device, views.to_view_settings()
    pixel_budget, window = get_pixels_per_batch(device) // 2, views.window[::-1]

    def predict_batch(images: Sequence[Tensor]) -> Tensor:
        reseed()
        return model.predict_probabilities(images, dropout)

    jobs = plan_prediction_batches(dataset, indices, loading, pixel_budget, model.size_divisibility)
    for batch in iter_prediction_batches(dataset, jobs, loading, device, on_unreadable):
        is_whole = [not views.needs_sliding_window(max(image.shape[1:])) for image in batch.images]
        whole = [image for image, flag in zip(batch.images, is_whole, strict=True) if flag]
        outputs = iter(predict_batch(whole) if whole else ())
        for row, image, flag in zip(batch.rows, batch.images, is_whole, strict=True):
            maps = next(outputs) if flag else _predict_sliding_window(predict_batch, image, window, pixel_budget)
            maps = maps[:, : image.shape[1], : image.shape[2]]
            yield _postprocess_probabilities(row, maps, model.classes, dataset.sizes[row])


def _predict_sliding_window(
    predict_batch: Callable[[Sequence[Tensor]], Tensor], image: Tensor, window: Sequence[int], pixel_budget: int
) -> Tensor:
    """Return [K, h, w] the mean over the windows that cover each pixel of `image` [3, h, w].

    The last window along each axis is shifted back inside the image.
    """
    spans = [
        [
            slice(start, start + side)
            for start in [*range(0, length - side, int(WINDOW_STEP * side)), max(0, length - side)]
        ]
        for length, side in zip(image.shape[1:], window, strict=True)
    ]
    windows, chunk_size = list(product(*spans)), max(1, pixel_budget // (window[0] * window[1]))
    total, count = None, torch.zeros(image.shape[1:], device=image.device)
    for start in range(0, len(windows), chunk_size):
        chunk = windows[start : start + chunk_size]
        for (ys, xs), window_outputs in zip(chunk, predict_batch([image[:, ys, xs] for ys, xs in chunk]), strict=True):
            total = window_outputs.new_zeros(len(window_outputs), *count.shape) if total is None else total
            total[:, ys, xs] += window_outputs
            count[ys, xs] += 1
    assert total is not None
    return total.div_(count)


def _postprocess_probabilities(row: int, outputs: Tensor, classes: int, size: np.ndarray) -> SegmentationPrediction:
    """Upsample `outputs` [C or C + 1, h, w] from the input resolution to `size`, and take the best class."""
    shape, chunk_size = size[::-1].tolist(), max(1, MAX_UPSAMPLED_VALUES // int(size.prod()))
    confidence, labels = outputs.new_zeros(shape), outputs.new_zeros(shape, dtype=torch.uint8)
    for first in range(0, classes, chunk_size):
        best, label = resize_bilinear(outputs[None, first : min(classes, first + chunk_size)], shape)[0].max(0)
        labels, confidence = labels.where(best <= confidence, label.byte() + first), confidence.maximum(best)
    uncertainty = (
        resize_bilinear(outputs[None, classes:], shape)[0, 0] if len(outputs) > classes else outputs.new_zeros(())
    )
    return SegmentationPrediction(row, *(values.cpu().numpy() for values in (labels, confidence, uncertainty)))
