"""UniMatch (Yang et al., 2023): one weak view supervises two strong views and a feature perturbation of itself."""

from typing import ClassVar

import torch
import torch.nn.functional as F

from cucssod.engine.stage import Losses
from cucssod.loading.loader import Batch
from cucssod.methods.segmentation.fixmatch import FixMatch
from cucssod.methods.settings.segmentation import UniMatchSettings


class UniMatch(FixMatch):
    Settings: ClassVar[type[UniMatchSettings]] = UniMatchSettings
    settings: UniMatchSettings

    def get_strong_view_names(self) -> list[str]:
        return [f"strong_{index + 1}" for index in range(self.settings.unimatch.strong_views)]

    def compute_losses(self, batch: Batch) -> Losses:
        student, labeled, weak = self.student, batch["labeled"], batch["weak"]
        dropout, size, terms = self.settings.unimatch.feature_dropout, weak.images[0].shape[1:], {}
        if dropout:
            features = student.extract_features(labeled.images + weak.images)
            joint_features = [torch.cat([clean, F.dropout2d(clean[len(labeled) :], dropout)]) for clean in features]
            coarse_logits, weak_logits, perturbed_logits = student.head(joint_features).split(
                [len(labeled), len(weak), len(weak)]
            )
            pseudo_labels, metrics = self.predict_pseudo_labels(
                batch, student.upsample_logits(weak_logits.detach(), size)
            )
            labeled_logits = student.upsample_logits(coarse_logits, size)
            terms["features"] = (
                self.compute_unlabeled_loss(student.upsample_logits(perturbed_logits, size), pseudo_labels) / 2
            )
        else:
            labeled_logits, (pseudo_labels, metrics) = (
                student(labeled.stack_images()),
                self.predict_pseudo_labels(batch),
            )

        images, targets = zip(
            *(self.apply_cutmix(batch, name, pseudo_labels) for name in self.get_strong_view_names()), strict=True
        )
        view_weight = (0.5 if dropout else 1) / len(images)
        for name, logits, target in zip(
            self.get_strong_view_names(), student(torch.cat(images)).split(len(weak)), targets, strict=True
        ):
            terms[name] = view_weight * self.compute_unlabeled_loss(logits, target)
        return Losses(self.combine_losses(labeled_logits, labeled, **terms), metrics)
