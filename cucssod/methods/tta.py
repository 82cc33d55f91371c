"""Test-time augmentation (TTA) of a teacher's predictions, and encoder features, as columns for a label stage."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cucssod.data.dataset import Dataset
from cucssod.errors import InputError
from cucssod.inference.detection import (
    is_near_detection_limit,
    iterate_feature_batches,
    raise_detection_limits,
    unpad_columns,
)
from cucssod.loading.batch import AugmentedBatch, collate_images
from cucssod.loading.settings import ViewSettings
from cucssod.loading.transforms import View, flip_view, resize_view
from cucssod.models.base import Detector
from cucssod.models.layers import get_compute_dtype
from cucssod.models.pretrained import WeightOptionNames, check_name, check_weights, fetch_weights
from cucssod.models.roi_feature_extractor import BoxEncoder
from cucssod.models.settings import BackboneSettings, DropoutSettings
from cucssod.ops.boxes import Boxes, gather_per_image, get_box_sizes, join_boxes
from cucssod.ops.matching import match_candidates
from cucssod.ops.nms import apply_batched_nms

Columns = dict[str, np.ndarray]
ENCODER_OPTION_NAMES = WeightOptionNames("rounds.encoder", "the setting rounds.encoder_weights", "rounds.encoder=''")
MIN_SCORE = 0.05  # low, since label refinement may raise a box's score
SAME_OBJECT_IOU, POSITIVE_IOU, BACKGROUND_IOU = 0.7, 0.5, 0.4
TTA_SCALE = 0.75
ENCODER_SCALE, ENCODER_SIZE_RANGE = 1.1, (252, 518)  # relative to the teacher's view; limits on the long side
BOX_NOISE_STD = 0.08  # relative to the box size, so that the probe is fitted on boxes as imprecise as the teacher's


@dataclass
class PseudoLabelGenerator:
    views: ViewSettings
    dropout: DropoutSettings
    encoder_name: str
    encoder_weights: Path | None
    encoder_warning: str = ""  # set if the encoder could not be loaded

    @cached_property
    def encoder(self) -> BoxEncoder | None:
        """Build the encoder on first use, so that a run that resumes after its label stages needs no download."""
        with self._catch_encoder_errors(), torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
            if self.encoder_name and not self.encoder_warning:
                return BoxEncoder(
                    self.encoder_name, self.encoder_weights or fetch_weights(self.encoder_name, ENCODER_OPTION_NAMES)
                )
        return None

    @contextmanager
    def _catch_encoder_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.encoder_warning = f"The pseudo-labels are less accurate without the encoder. {error}"

    def prepare_encoder(self) -> None:
        """Validate the encoder's name and weights, and download them now, outside the label stages' time limit."""
        if not self.encoder_name:
            return
        check_name(self.encoder_name, ENCODER_OPTION_NAMES)
        if self.encoder_weights:
            check_weights(BackboneSettings(name=self.encoder_name), self.encoder_weights, ENCODER_OPTION_NAMES)
        else:
            with self._catch_encoder_errors():
                fetch_weights(self.encoder_name, ENCODER_OPTION_NAMES)

    def predict_unlabeled_images(self, teacher: Detector, dataset: Dataset, image_indices: list[int]) -> Columns:
        """Return one row per detected object. Its box and probabilities are means over the TTA views."""
        batches = []
        for views, features in iterate_feature_batches(teacher, dataset, image_indices, self.views):
            detections, embeddings = _detect_class_agnostic_boxes(teacher, features)
            predictions = [_rescore_in_views(teacher, detections, views, views, features)]
            for augmented in map(views.map_views, self._get_tta_transforms()):
                augmented_features = teacher.extract_features(collate_images(augmented))
                predictions.append(_rescore_in_views(teacher, detections, views, augmented, augmented_features))
            xyxy, probabilities = map(torch.stack, zip(*predictions, strict=True))  # [views, B, K, ...]
            boxes = replace(detections, xyxy=xyxy.mean(0))
            original = views.to_original(boxes)
            columns = {
                "xyxy": original.xyxy,
                "probabilities": probabilities.mean(0),
                "uncertainty": teacher.estimate_class_uncertainty(detections, embeddings, self.dropout),
                "jitter": (xyxy.std(0) / get_box_sizes(boxes.xyxy).clamp(min=1).repeat(1, 1, 2)).mean(2),
                "features": self._encode_boxes(views, boxes),
            }
            batches.append(unpad_columns(original.mask, views.rows, **columns) | {"seen": np.array(views.rows)})
        return concat_columns(batches)

    def extract_labeled_features(self, teacher: Detector, dataset: Dataset, image_indices: list[int]) -> Columns:
        """Return features and true labels of the ground-truth boxes, noisy copies and the teacher's detections."""
        batches = []
        for views, features in iterate_feature_batches(
            teacher, dataset, image_indices if self.encoder else [], self.views
        ):
            ground_truth = views.get_targets()
            noise = (
                BOX_NOISE_STD * torch.randn_like(ground_truth.xyxy) * get_box_sizes(ground_truth.xyxy).repeat(1, 1, 2)
            )
            detections, _ = _detect_class_agnostic_boxes(teacher, features)
            boxes = join_boxes(ground_truth, replace(ground_truth, xyxy=ground_truth.xyxy + noise), detections)
            matches = match_candidates(boxes.xyxy, ground_truth, BACKGROUND_IOU, POSITIVE_IOU)
            labels = gather_per_image(ground_truth.labels, matches.target).where(matches.positive, teacher.num_classes)
            columns = {"label": labels, "features": self._encode_boxes(views, boxes)}
            batches.append(unpad_columns(boxes.mask & (matches.positive | matches.negative), views.rows, **columns))
        return concat_columns(batches)

    def _get_tta_transforms(self) -> Iterator[Callable[[View], View]]:
        yield partial(_scale_view, factor=TTA_SCALE)
        if self.views.flip or self.views.marked_flip:
            yield partial(_flip_view, marked=not self.views.flip)

    def _encode_boxes(self, views: AugmentedBatch, boxes: Boxes) -> Tensor:
        """Return the encoder's features [B, K, D] of `boxes`. D is 0 without an encoder."""
        if (encoder := self.encoder) is None:
            return boxes.xyxy[..., :0]
        # Autocast would keep the transformer's residual stream in fp32, which is slower.
        encoder.to(views.device, torch.bfloat16 if get_compute_dtype(boxes.xyxy) == torch.bfloat16 else torch.float32)
        long_side = max(max(image.shape[1:]) for image in views.images)
        target_size = np.clip(ENCODER_SCALE * long_side, *ENCODER_SIZE_RANGE) // encoder.stride * encoder.stride
        scaled_views = views.map_views(partial(_scale_view, factor=target_size / long_side))
        return encoder(scaled_views.images, views.transform_boxes(boxes, to=scaled_views)).half()


def _detect_class_agnostic_boxes[Features](teacher: Detector[Features], features: Features) -> tuple[Boxes, Tensor]:
    """Return one box per object, after class-agnostic NMS, and the boxes' embeddings [B, K, D]."""
    detections = teacher.predict_boxes(features, MIN_SCORE)
    if is_near_detection_limit(
        teacher, detections
    ).any():  # objects past the detection limits would be trained as background
        return _detect_class_agnostic_boxes(raise_detection_limits(teacher), features)
    class_agnostic = replace(detections, labels=0 * detections.labels)
    index, mask = apply_batched_nms(class_agnostic, SAME_OBJECT_IOU, detections.mask.shape[1])
    return Boxes(
        gather_per_image(detections.xyxy, index), gather_per_image(detections.labels, index), mask
    ), gather_per_image(detections.embeddings, index)


def _rescore_in_views[Features](
    teacher: Detector[Features], boxes: Boxes, source: AugmentedBatch, views: AugmentedBatch, features: Features
) -> tuple[Tensor, Tensor]:
    """Rescore `boxes` in `views`. Return xyxy [B, K, 4] in the pixels of `source`, and probabilities [B, K, C + 1]."""
    boxes = source.transform_boxes(boxes, to=views)
    xyxy, probabilities = teacher.rescore_boxes(features, boxes)
    return views.transform_boxes(replace(boxes, xyxy=xyxy), to=source).xyxy, probabilities


def _scale_view(view: View, factor: float) -> View:
    width, height = (max(1, round(factor * side)) for side in view.size)
    return resize_view(view, (width, height))


def _flip_view(view: View, marked: bool) -> View:
    return replace(flip_view(view), is_flipped=marked)


def select_classes(columns: Columns, class_indices: np.ndarray) -> Columns:
    """Return `columns` with the probabilities of `class_indices` [C], and 0 for an index of -1.

    The probability of the other classes goes to the background, and boxes of only those classes are dropped.
    """
    probabilities = columns["probabilities"][:, class_indices] * (class_indices >= 0)
    background = (1 - probabilities.sum(1, keepdims=True)).clip(min=0)
    is_candidate = probabilities.max(1) > MIN_SCORE
    columns = columns | {"probabilities": np.hstack([probabilities, background])}
    return {name: column if name == "seen" else column[is_candidate] for name, column in columns.items()}


def concat_columns(batches: list[Columns]) -> Columns:
    return {name: np.concatenate([batch[name] for batch in batches]) for name in (batches[0] if batches else ())}
