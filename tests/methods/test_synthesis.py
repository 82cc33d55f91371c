from math import log

import numpy as np
import pytest
import torch
from torch import nn

from cucssod.data.locate import locate_images
from cucssod.data.read import read_labeled
from cucssod.engine.device import open_device_context
from cucssod.engine.optimizer import OptimizerWrapper
from cucssod.engine.pseudo_label_store import LabelStore
from cucssod.loading.batch import collate_images
from cucssod.loading.loader import TrainingBatches
from cucssod.methods.base import TrainingData
from cucssod.methods.synthesis.adversarial_training import Crops, compute_feature_matching_loss
from cucssod.models.refiner import extract_box_crops
from cucssod.ops.boxes import join_images
from cucssod.structures import Targets
from tests.helpers import as_boxes, build_tiny_method, load_first_batch

REAL, BACKGROUND, UNLABELED, GENERATED = 0.8, 0.6, 0.3, 0.1


class StubModule(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        self.forward = function
        vars(self).update(attributes)


def build_stub_trainer(**settings):
    """A crop is one number v. D_spe gives v, D_con v or v / 2 for background, and the PRC v for the object."""
    trainer = build_tiny_method(
        "synthesis", game={"matching": 2, "refiner_matching": 3, "classification": 5} | settings
    ).game
    trainer.generator = StubModule(lambda labels: torch.full((len(labels), 1), GENERATED), num_classes=2)
    trainer.specific = StubModule(lambda crops: crops[:, 0].logit())
    trainer.conditional = StubModule(lambda crops, labels: (crops[:, 0] / (1 + labels)).logit())
    classify = lambda hidden: torch.cat([hidden, 1 - hidden], 1).log()  # noqa: E731
    trainer.refiner = StubModule(classify, compute_hidden=lambda crops: crops, classifier=classify)
    objects, labels = torch.tensor([[REAL]]), torch.tensor([0, 1])
    return trainer, Crops(objects, torch.tensor([[REAL], [BACKGROUND]]), labels, torch.tensor([[UNLABELED]]))


def to_floats(terms):
    return [float(term) for term in terms.values()]


def test_the_discriminators_losses_equal_manual_calculation():
    trainer, crops = build_stub_trainer()  # the PRC classifies the unlabeled crop as background
    expected = [-(log(0.8) + log(0.3)) / 2, -(log(0.9) + log(0.95)) / 2 / 2, -log(0.85) / 2]
    assert to_floats(trainer.compute_conditional_losses(crops)) == pytest.approx(expected)
    assert to_floats(trainer.compute_specific_losses(crops)) == pytest.approx([-log(0.8), -log(0.9)])


@pytest.mark.parametrize(
    ("saturating", "expected"),
    [(True, [(log(0.9) + log(0.95)) / 2, log(0.9)]), (False, [-(log(0.1) + log(0.05)) / 2, -log(0.1)])],
)
def test_the_generators_losses_equal_manual_calculation(saturating, expected):
    trainer, crops = build_stub_trainer(saturating=saturating)
    assert to_floats(trainer.compute_generator_losses(crops)) == pytest.approx([*expected, 2 * 0.7**2])


def test_the_prcs_losses_equal_manual_calculation():
    trainer, crops = build_stub_trainer()
    real = [5 * -(log(0.8) + log(0.4)) / 2, 5 * -(0.3 * log(0.3) + 0.7 * log(0.7))]
    assert to_floats(trainer.compute_refiner_losses(crops)) == pytest.approx(
        [*real, 5 * -log(0.1), 0.7 * log(0.85), 3 * 0.7**2]
    )
    assert to_floats(build_stub_trainer(generate=False)[0].compute_refiner_losses(crops)) == pytest.approx(real)


def test_features_are_matched_class_by_class():
    real, generated = torch.tensor([[1.0, 0], [3, 0], [0, 2]]), torch.tensor([[0.0, 0], [1, 0], [3, 2]])
    assert compute_feature_matching_loss(real, generated, torch.tensor([0, 0, 1]), 2) == pytest.approx(
        (3 / 3) ** 2 + (-3 / 3) ** 2
    )


@pytest.fixture
def data(shapes, tmp_path):
    dataset = locate_images(read_labeled(shapes.labeled))
    return TrainingData(dataset, dataset.drop_labels(), store=LabelStore(tmp_path))


def test_each_update_changes_only_its_network(data):
    method = build_tiny_method("synthesis", **{"game.batch": 4, "budget.steps": 100})
    _, *crop_stages, _, adversarial_stage, _, _ = method.build_stages(data)
    for stage in crop_stages:
        with torch.no_grad():
            data.store.save_shard(stage.name, 0, stage.predict_shard([0, 1, 2]))
    batch = next(
        TrainingBatches(adversarial_stage.streams(), method.settings.views, torch.device("cpu"), (0,)).iter_from_step(0)
    )
    assert (batch["objects"].get_targets().labels < 4).all() and (batch["background"].get_targets().labels == 4).all()
    with open_device_context("cpu", "fp32") as hardware:
        for update, name in zip(
            adversarial_stage.updates, ("conditional", "specific", "generator", "refiner"), strict=True
        ):
            before = {key: value.clone() for key, value in method.named_parameters()}
            OptimizerWrapper(update, method.settings.optimizer, hardware).step(batch, 0.01)
            changed_names = {key for key, value in method.named_parameters() if not value.equal(before[key])}
            assert {".".join(key.split(".")[:2]) for key in changed_names} == {f"game.{name}"}
            assert all(parameter.grad is None for parameter in method.parameters())


def test_crop_contains_box_with_margin():
    image = torch.zeros(3, 100, 80, dtype=torch.uint8)
    image[0, 20:70, 30:55] = 200
    (crop,) = extract_box_crops([image], as_boxes(torch.tensor([[[30.0, 20, 55, 70]]])), (29, 58))
    assert (crop[0, 5:-5, 3:-3] == 200).all() and crop[0, :3].sum() == crop[0, :, 0].sum() == crop[1].sum() == 0


def test_self_training_has_neighbor_loss_and_no_unlabeled_background_loss(data):
    method = build_tiny_method("synthesis", **{"model.roi.dropout": 0, "budget.steps": 100})
    method.student.roi_head.classifier.weight.data *= 50
    boxes = data.labeled.boxes
    data.store.save_shard("pseudo-boxes", 0, vars(boxes) | {"seen": boxes.image})
    batch = load_first_batch(method, data)
    labeled, strong = batch["labeled"], batch["strong"]
    torch.manual_seed(1)
    terms = method.compute_joint_losses(labeled, strong, Targets.from_boxes(strong.get_targets()), unlabeled_weight=0.5)
    torch.manual_seed(1)
    features = method.student.extract_features(collate_images(labeled, strong))
    outputs = method.student.forward_heads(features, join_images(labeled.get_targets(), strong.get_targets()))
    logits, objects = outputs.roi_outputs.logits, outputs.rois.positive
    expected = nn.functional.cross_entropy(logits[8:][objects[8:]], outputs.rois.labels[8:][objects[8:]])
    assert terms["unlabeled_class"].item() == pytest.approx(0.5 * expected.item())

    torch.manual_seed(3)
    actual = method.compute_neighbor_loss(features, outputs).item()
    torch.manual_seed(3)
    xyxy, is_positive = outputs.rois.xyxy[:, :12], objects[:, :12]
    shifted_boxes = (xyxy + (0.2 * torch.rand_like(xyxy) - 0.1) * (xyxy[..., 2:] - xyxy[..., :2]).repeat(1, 1, 2))[
        is_positive
    ]
    head, image = method.student.roi_head, is_positive.nonzero()[:, 0]
    first, second = (
        head.predict_probabilities(head.embed_rois(features, boxes, image))
        for boxes in (xyxy[is_positive], shifted_boxes)
    )
    assert 1e-5 < actual == pytest.approx((first - second).square().sum(1).mean().item(), rel=1e-3)


def test_prc_filters_detections(data):
    method = build_tiny_method("synthesis", **{"self_training.score": 0.15}).eval()
    with torch.no_grad():
        unrefined = method.label_images(data.unlabeled_dataset, [0, 1])
        method.initialize_refiner()
        method.game.refiner.classifier.weight.zero_()
        method.game.refiner.classifier.bias.copy_(torch.tensor([0, 0, 9.0, 0, 0]))
        refined = method.label_images(data.unlabeled_dataset, [0, 1])
    assert 0 < len(refined["label"]) < len(unrefined["label"])
    np.testing.assert_array_equal(refined["xywh"], unrefined["xywh"][unrefined["label"] == 2])
