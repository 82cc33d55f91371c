"""UniMatch V2 (Yang et al., 2025): a teacher supervises two strong views with complementary channel dropout."""

import torch
from torch import Tensor

from cucssod.engine.stage import Losses
from cucssod.loading.loader import Batch
from cucssod.methods.segmentation.fixmatch import FixMatch
from cucssod.methods.settings.segmentation import UNIMATCH_V2_DEFAULTS


class UniMatchV2(FixMatch):
    defaults = UNIMATCH_V2_DEFAULTS

    def get_strong_view_names(self) -> list[str]:
        return ["strong_1", "strong_2"]

    def compute_losses(self, batch: Batch) -> Losses:
        student, labeled, (pseudo_labels, metrics) = self.student, batch["labeled"], self.predict_pseudo_labels(batch)
        images, targets = zip(
            *(self.apply_cutmix(batch, name, pseudo_labels) for name in self.get_strong_view_names()), strict=True
        )
        features, batch_size = student.extract_features(torch.cat(images)), len(images[0])
        masks = sample_complementary_masks(batch_size, max(level.shape[1] for level in features), labeled.device)
        coarse_logits = student.head(
            [level * masks[:, : level.shape[1], None, None].to(level.dtype) for level in features]
        )
        strong_logits = student.upsample_logits(coarse_logits, images[0].shape[2:]).split(batch_size)
        terms = {
            name: self.compute_unlabeled_loss(logits, target) / 2
            for name, logits, target in zip(self.get_strong_view_names(), strong_logits, targets, strict=True)
        }
        return Losses(self.combine_losses(student(labeled.stack_images()), labeled, **terms), metrics)


def sample_complementary_masks(batch_size: int, channel_count: int, device: torch.device) -> Tensor:
    """Return dropout masks [2 * batch_size, channel_count] for two views.

    Each channel is doubled in one view and dropped in the other. Half of the images have no dropout.
    """
    first = 2.0 * (torch.rand(batch_size, channel_count, device=device) < 0.5)
    first = first.where(torch.randperm(batch_size, device=device)[:, None] >= batch_size // 2, 1)
    return torch.cat([first, 2 - first])
