"""Instant-Teaching (Zhou et al., 2021): the model labels its own weak views, and trains with Mixup and Mosaic."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from cucssod.engine.stage import LabelStage, Losses, Stage
from cucssod.inference.detection import PseudoLabelThresholds
from cucssod.loading.copy_paste import MIN_VISIBLE
from cucssod.loading.loader import Batch
from cucssod.loading.transforms import FILL
from cucssod.methods.base import TrainingData
from cucssod.methods.settings.detection import InstantTeachingSettings
from cucssod.methods.supervised import Supervised
from cucssod.ops.boxes import Boxes, compute_box_areas, join_boxes, join_images
from cucssod.ops.transfer import copy_to_device
from cucssod.structures import Targets

MOSAIC_CUT_RANGE = (0.3, 0.7)  # as fractions of the image's width or height


class InstantTeaching(Supervised):
    Settings = InstantTeachingSettings
    needs_unlabeled = True
    settings: InstantTeachingSettings

    def build_stages(self, data: TrainingData) -> list[Stage | LabelStage]:
        self.audit = data.audit
        burn_in = self.build_supervised_stage("burn-in", self.settings.instant.burn_in, data)
        streams, updates = self.build_streams(data, data.unlabeled_dataset), [self.build_update(self.compute_losses)]
        return [burn_in, Stage("semi-supervised", 1 - burn_in.budget_fraction, streams, updates, ["student"])]

    def compute_losses(self, batch: Batch) -> Losses:
        labeled, strong, instant = batch["labeled"], batch["strong"], self.settings.instant
        pseudo_boxes, metrics = self.predict_pseudo_boxes(self.student.eval(), batch, instant.score)
        self.student.train()
        ground_truth, mixed = labeled.get_targets(), []
        for index, is_flipped in enumerate(strong.is_flipped):
            # The flip flag applies to the whole view, so both images must have the same orientation.
            labeled_index = index % len(labeled)
            labeled_image, boxes = labeled.images[labeled_index], ground_truth[labeled_index : labeled_index + 1]
            if is_flipped != labeled.is_flipped[labeled_index]:
                labeled_image, boxes = labeled_image.flip(2), _flip_boxes(boxes, labeled_image.shape[2])
            mix_images = apply_mixup if torch.rand(()) < instant.mixup else apply_mosaic
            mixed.append(mix_images(strong.images[index], pseudo_boxes[index : index + 1], labeled_image, boxes))
        targets = join_images(*(Targets.from_boxes(boxes, class_weights) for _, boxes, class_weights in mixed))
        mixed_views = strong.with_images([image for image, _, _ in mixed])
        return Losses(self.compute_joint_losses(labeled, mixed_views, targets, instant.weight), metrics)

    def build_pseudo_label_thresholds(self) -> PseudoLabelThresholds:
        return self.build_score_thresholds(self.settings.instant.score)


def apply_mixup(first: Tensor, first_boxes: Boxes, second: Tensor, second_boxes: Boxes) -> tuple[Tensor, Boxes, Tensor]:
    """Blend two images [3, h, w] with boxes [1, K]. Return the image, all boxes and their weights [1, K + K]."""
    ratio, (first, second) = float(torch.rand(())), _pad_to_same_size(first, second)
    class_weights = torch.cat([first_boxes.mask * ratio, second_boxes.mask * (1 - ratio)], 1)
    image = torch.lerp(second.float(), first.float(), ratio).round_().byte()
    return image, join_boxes(first_boxes, second_boxes), class_weights


def apply_mosaic(
    first: Tensor, first_boxes: Boxes, second: Tensor, second_boxes: Boxes
) -> tuple[Tensor, Boxes, Tensor]:
    """Join the left or top of `first` with the rest of `second`. The shapes are those of `apply_mixup`."""
    axis, (first, second) = int(torch.randint(2, ())), _pad_to_same_size(first, second)  # 0 is x
    size = [first.shape[2], first.shape[1]]
    cut = int(size[axis] * float(torch.empty(()).uniform_(*MOSAIC_CUT_RANGE)))
    start, end = [0, 0], list(size)
    start[axis] = end[axis] = cut
    image = torch.cat([first.narrow(2 - axis, 0, cut), second.narrow(2 - axis, cut, size[axis] - cut)], 2 - axis)
    boxes = join_boxes(_clip_boxes(first_boxes, [0, 0], end), _clip_boxes(second_boxes, start, size))
    return image, boxes, boxes.mask.float()


def _pad_to_same_size(*images: Tensor) -> list[Tensor]:
    height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
    return [F.pad(image, (0, width - image.shape[2], 0, height - image.shape[1]), value=FILL) for image in images]


def _clip_boxes(boxes: Boxes, start: list[int], end: list[int]) -> Boxes:
    xyxy = boxes.xyxy.clamp(*(copy_to_device(2 * corner, boxes.xyxy.device, torch.float32) for corner in (start, end)))
    return replace(boxes, xyxy=xyxy).where(compute_box_areas(xyxy) >= MIN_VISIBLE * compute_box_areas(boxes.xyxy))


def _flip_boxes(boxes: Boxes, width: int) -> Boxes:
    x0, y0, x1, y1 = boxes.xyxy.unbind(-1)
    return replace(boxes, xyxy=torch.stack([width - x1, y0, width - x0, y1], -1))
