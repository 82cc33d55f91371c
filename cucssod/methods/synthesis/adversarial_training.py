"""Equations 1 to 8 of Wu et al. (2019): a generator, two discriminators and the refinement classifier (PRC).

A discriminator gives a logit d, so log D is -softplus(-d) and log(1 - D) is -softplus(d).
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cucssod.data.active_learning import rank_within_groups
from cucssod.engine.settings import OptimizerSettings
from cucssod.engine.stage import Losses, Update
from cucssod.loading.loader import Batch
from cucssod.methods.settings.detection import AdversarialSettings
from cucssod.methods.synthesis.gan import COMPONENT_COUNT, Discriminator, Generator
from cucssod.models.refiner import Refiner, normalize_crops

WARMUP_LEARNING_RATE = 6e-3


class Crops(NamedTuple):
    objects: Tensor  # [N, 3, h, w]
    labeled: Tensor  # [2 N, 3, h, w] the objects, followed by background crops
    labels: Tensor  # [2 N]
    unlabeled: Tensor  # [N, 3, h, w]

    @staticmethod
    def from_batch(batch: Batch) -> Crops:
        objects, background, unlabeled = (
            normalize_crops(batch[name].stack_images()) for name in ("objects", "background", "unlabeled")
        )
        labels = torch.cat([batch[name].get_targets().labels[:, 0] for name in ("objects", "background")])
        return Crops(objects, torch.cat([objects, background]), labels, unlabeled)


class AdversarialTrainer(nn.Module):
    """Holds the generator, both discriminators and the PRC, and defines their losses."""

    originals: Tensor  # [K, 3, h, w] uint8: the reference crop of each component of the generator's noise

    def __init__(self, settings: AdversarialSettings, refiner: Refiner) -> None:
        super().__init__()
        self.settings, self.refiner = settings, refiner
        size, num_classes = refiner.settings.crop, refiner.classifier.out_features
        self.generator = Generator(size, num_classes, settings.width)
        self.conditional = Discriminator(size, settings.width, num_classes)
        self.specific = Discriminator(size, settings.width)
        self.register_buffer("originals", torch.zeros(COMPONENT_COUNT, 3, *size[::-1], dtype=torch.uint8))

    def set_reference_crops(self, crops: np.ndarray, labels: np.ndarray) -> None:
        """Choose the reference crops from crops [N, h, w, 3], round-robin over the classes and fewer of background."""
        ranks = rank_within_groups(labels, np.random.default_rng(0).permutation(len(labels)).argsort())
        ranks *= np.where(labels == self.generator.num_classes - 1, 4, 1)
        indices = np.resize(np.lexsort((labels, ranks)), COMPONENT_COUNT)
        self.originals.copy_(torch.from_numpy(crops[indices]).permute(0, 3, 1, 2))
        self.generator.owners.copy_(torch.from_numpy(labels[indices]))

    def build_warmup_update(self) -> Update:
        """Return the update that fits the generator to its reference crops, far faster than adversarial training."""

        def compute_losses(batch: Batch) -> Losses:
            indices = torch.randperm(COMPONENT_COUNT, device=self.originals.device)[: self.settings.batch]
            means, labels = self.generator.means[indices], self.generator.owners[indices]
            generated = self.generator.generate_from_means(means, labels)
            return Losses({"generator_warm_up": F.l1_loss(generated, normalize_crops(self.originals[indices]))})

        adam = OptimizerSettings(name="adamw", rate=WARMUP_LEARNING_RATE, weight_decay=0, warmup=0.02, decay="cosine")
        return Update(self.generator, compute_losses, optimizer=adam)

    def build_updates(self) -> list[Update]:
        """Return the updates of one adversarial step: the discriminators, the generator and the PRC, in that order."""
        settings = self.settings
        adam = OptimizerSettings(
            name="adamw", rate=settings.rate, momentum=0.5, weight_decay=0, warmup=0, decay="constant"
        )
        generator_adam = adam.model_copy(update={"rate": settings.generator_rate})
        refiner_adam = OptimizerSettings(
            name="adamw", rate=settings.refiner_rate, backbone_rate=0.2, warmup=0.05, decay="cosine"
        )

        def build_update(model: nn.Module, losses: Callable[[Crops], dict[str, Tensor]]) -> Update:
            return Update(model, lambda batch: Losses(losses(Crops.from_batch(batch))), optimizer=adam)

        refiner = build_update(self.refiner, self.compute_refiner_losses)
        refiner = replace(refiner, backbone=self.refiner.backbone, optimizer=refiner_adam)
        if not settings.generate:
            return [refiner]
        return [
            build_update(self.conditional, self.compute_conditional_losses),
            build_update(self.specific, self.compute_specific_losses),
            replace(build_update(self.generator, self.compute_generator_losses), optimizer=generator_adam),
            refiner,
        ]

    def compute_conditional_losses(self, crops: Crops) -> dict[str, Tensor]:
        """Return the loss terms of the class-conditional discriminator (equation 7)."""
        with torch.no_grad():
            generated, predicted_labels = self.generator(crops.labels), self.refiner(crops.unlabeled).argmax(1)
        return {
            "conditional_real": F.softplus(-self.conditional(crops.labeled, crops.labels)).mean(),
            "conditional_generated": F.softplus(self.conditional(generated, crops.labels)).mean() / 2,
            "conditional_guessed": F.softplus(self.conditional(crops.unlabeled, predicted_labels)).mean() / 2,
        }

    def compute_specific_losses(self, crops: Crops) -> dict[str, Tensor]:
        """Return the loss terms of the discriminator of object crops (equation 8)."""
        with torch.no_grad():
            generated = self.generator(crops.labels[: len(crops.objects)])
        return {
            "specific_real": F.softplus(-self.specific(crops.objects)).mean(),
            "specific_generated": F.softplus(self.specific(generated)).mean(),
        }

    def compute_generator_losses(self, crops: Crops) -> dict[str, Tensor]:
        """Return the loss terms of the generator (equations 1 to 3)."""
        generated, object_count = self.generator(crops.labels), len(crops.objects)
        with torch.no_grad():
            real = self.refiner.compute_hidden(crops.objects)
        matching_loss = compute_feature_matching_loss(
            real,
            self.refiner.compute_hidden(generated[:object_count]),
            crops.labels[:object_count],
            self.generator.num_classes,
        )
        return {
            "generator_conditional": self.compute_adversarial_loss(self.conditional(generated, crops.labels)),
            "generator_specific": self.compute_adversarial_loss(self.specific(generated[:object_count])),
            "generator_matching": self.settings.matching * matching_loss,
        }

    def compute_adversarial_loss(self, logits: Tensor) -> Tensor:
        return -F.softplus(logits).mean() if self.settings.saturating else F.softplus(-logits).mean()

    def compute_refiner_losses(self, crops: Crops) -> dict[str, Tensor]:
        """Return the loss terms of the PRC (equations 4 to 6)."""
        settings, object_labels = self.settings, crops.labels[: len(crops.objects)]
        with torch.no_grad():
            inputs = [crops.labeled, crops.unlabeled, *([self.generator(object_labels)] if settings.generate else [])]
        hidden, sizes = self.refiner.compute_hidden(torch.cat(inputs)), list(map(len, inputs))
        log_probs = self.refiner.classifier(hidden).float().log_softmax(1)
        labeled_log_probs, unlabeled_log_probs, *generated_log_probs = log_probs.split(sizes)
        entropy = -(unlabeled_log_probs.exp() * unlabeled_log_probs).sum(1).mean()
        terms = {
            "refiner_labeled": settings.classification * F.nll_loss(labeled_log_probs, crops.labels),
            "refiner_entropy": settings.classification * entropy,
        }
        if not generated_log_probs:
            return terms
        confidence, predicted_labels = unlabeled_log_probs.exp().max(1)
        with torch.no_grad():
            log_fake_probability = -F.softplus(self.conditional(crops.unlabeled, predicted_labels))
        matching_loss = compute_feature_matching_loss(
            hidden[: len(object_labels)], hidden[-len(object_labels) :], object_labels, self.generator.num_classes
        )
        return terms | {
            "refiner_generated": settings.classification * F.nll_loss(generated_log_probs[0], object_labels),
            "refiner_adversarial": (confidence * log_fake_probability).mean(),
            "refiner_matching": settings.refiner_matching * matching_loss,
        }


def compute_feature_matching_loss(real: Tensor, generated: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """Return equation 3, summed over the classes. The features real and generated [N, D] share the labels [N]."""
    differences = real.new_zeros(num_classes, real.shape[1], dtype=torch.float32)
    differences = differences.index_add(0, labels, (real - generated).float())
    return (differences / len(labels)).square().sum()
