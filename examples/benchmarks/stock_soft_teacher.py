"""The GPU baseline: Soft Teacher on torchvision's stock Faster R-CNN, written the plain way."""

import copy
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import clip_boxes_to_image, remove_small_boxes

from cucssod.loading.batch import AugmentedBatch
from cucssod.ops.boxes import apply_affine_to_boxes


class StockSoftTeacher:
    def __init__(self, classes: int, device: torch.device, backbone: str = "resnet50") -> None:
        pyramid = resnet_fpn_backbone(backbone_name=backbone, weights=None, trainable_layers=3)
        for name, buffer in pyramid.body.named_buffers():
            if name.endswith("bn3.weight"):
                buffer.fill_(0.2)  # random weights behind frozen batch norm would overflow
        # The views have their size already, so torchvision's own resizing is switched off.
        self.student = FasterRCNN(pyramid, classes + 1, rpn_post_nms_top_n_train=1000, box_score_thresh=0.5).to(device)
        self.student.transform.resize = lambda image, target: (image, target)
        self.teacher = copy.deepcopy(self.student).eval().requires_grad_(False)
        trained = [parameter for parameter in self.student.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.SGD(trained, lr=1e-9, momentum=0.9, weight_decay=1e-4)
        self.scaler = torch.amp.GradScaler(enabled=device.type == "cuda")

    def step(self, batch: dict[str, AugmentedBatch]) -> float:
        with torch.autocast("cuda") if self.scaler.is_enabled() else nullcontext():
            truth = batch["labeled"].get_targets()
            targets = [
                {"boxes": xyxy[mask], "labels": labels[mask] + 1}
                for xyxy, labels, mask in zip(truth.xyxy, truth.labels, truth.mask, strict=True)
            ]
            supervised = self.student([image / 255 for image in batch["labeled"].images], targets)
            loss = sum(supervised.values()) + 4 * self.unsupervised_loss(batch["weak"], batch["strong"])
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        for teacher, student in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            teacher.lerp_(student.detach(), 0.001)
        return loss.item()

    def unsupervised_loss(self, weak: AugmentedBatch, strong: AugmentedBatch) -> Tensor:
        teacher, student = self.teacher, self.student
        to_strong = torch.tensor(strong.matrices) @ torch.tensor(weak.matrices).inverse()
        to_strong, to_weak = (m.float().to(weak.device) for m in (to_strong, to_strong.inverse()))
        with torch.no_grad():
            resized, _ = teacher.transform([image / 255 for image in weak.images])
            weak_features = teacher.backbone(resized.tensors)
            detections, _ = teacher.roi_heads(
                weak_features, teacher.rpn(resized, weak_features)[0], resized.image_sizes
            )
            spreads = self.measure_jitter(weak_features, detections, resized.image_sizes)
        images, _ = student.transform([image / 255 for image in strong.images])

        def select_targets(keeps: list[Tensor]) -> list[dict[str, Tensor]]:
            chosen = []
            for one, keep, matrix, size in zip(detections, keeps, to_strong, images.image_sizes, strict=True):
                boxes = clip_boxes_to_image(apply_affine_to_boxes(one["boxes"][keep][None], matrix[None])[0], size)
                real = remove_small_boxes(boxes, 0.01)
                chosen.append({"boxes": boxes[real], "labels": one["labels"][keep][real]})
            return chosen

        confident, stable = (
            select_targets([one["scores"] > 0.9 for one in detections]),
            select_targets([u < 0.02 for u in spreads]),
        )
        features = student.backbone(images.tensors)
        proposals, rpn = student.rpn(images, features, confident)

        rois, _, labels, _ = student.roi_heads.select_training_samples(proposals, confident)
        logits, _ = run_box_head(student, features, rois, images.image_sizes)
        with torch.no_grad():
            back = zip(rois, to_weak, resized.image_sizes, strict=True)
            weak_rois = [clip_boxes_to_image(apply_affine_to_boxes(r[None], m[None])[0], size) for r, m, size in back]
            background = run_box_head(teacher, weak_features, weak_rois, resized.image_sizes)[0].softmax(1)[:, 0]
        weights = background.where(torch.cat(labels) == 0, 1)
        entropy = (weights * F.cross_entropy(logits, torch.cat(labels), reduction="none")).sum() / weights.sum()
        _, regression = student.roi_heads(features, proposals, images.image_sizes, stable)
        return sum(rpn.values()) + entropy + regression["loss_box_reg"]

    def measure_jitter(self, features: dict, detections: list[dict[str, Tensor]], sizes: list) -> list[Tensor]:
        spreads = []
        for number, (one, size) in enumerate(zip(detections, sizes, strict=True)):
            boxes = one["boxes"].repeat(10, 1)
            if not len(boxes):
                spreads.append(one["scores"])
                continue
            boxes += 0.06 * torch.randn_like(boxes) * (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
            own = {name: level[number : number + 1] for name, level in features.items()}
            decoded = self.teacher.roi_heads.box_coder.decode(
                run_box_head(self.teacher, own, [boxes], [size])[1], [boxes]
            )
            refined = clip_boxes_to_image(decoded[range(len(boxes)), one["labels"].repeat(10)], size).view(10, -1, 4)
            sides = (refined[..., 2:] - refined[..., :2]).mean(0).clamp(min=1).repeat(1, 2)
            spreads.append((refined.std(0) / sides).mean(1))
        return spreads


def run_box_head(model: FasterRCNN, features: dict, rois: list[Tensor], sizes: list) -> tuple[Tensor, Tensor]:
    heads = model.roi_heads
    return heads.box_predictor(heads.box_head(heads.box_roi_pool(features, rois, sizes)))
