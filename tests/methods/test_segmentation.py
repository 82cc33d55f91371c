"""Tests of each method against a direct implementation of its equations, with separate forward passes."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import cucssod
from cucssod.data.locate import locate_images
from cucssod.data.read import read_labeled
from cucssod.engine.ema import update_teacher
from cucssod.engine.pseudo_label_store import LabelStore
from cucssod.loading.segmentation_transforms import SegmentationTransforms
from cucssod.methods import BUILT_IN
from cucssod.methods.base import TrainingData
from cucssod.methods.segmentation import unimatch_v2
from cucssod.methods.segmentation.losses import compute_dice_loss, compute_labeled_losses, compute_ohem_loss
from cucssod.methods.settings.segmentation import LossSettings
from cucssod.models.segmenter import Segmenter
from cucssod.ops.mask_ops import apply_pamr
from tests.helpers import load_first_batch

# DPT has no batch norm, so an image's logits do not depend on the batch that it is in.
SMALL_SETTINGS = {
    "model": {
        "architecture": "dpt",
        "width": 8,
        "blocks": [1, 2, 3, 5],
        "backbone": {"name": "test_vit", "pretrained": False},
    },
    "views": {"size": 64, "crop": 64, "scale": [0.6, 1.2]},
    "batch": {"labeled": 2, "unlabeled": 3},
}
THRESHOLD, CUTMIX_BOXES = 0.5, SegmentationTransforms.sample_cutmix_masks
BOXES = torch.zeros(2, 3, 64, 64, dtype=torch.bool)  # for each strong view
BOXES[0, 0, 10:40, 5:64] = BOXES[0, 2, 30:64, :20] = BOXES[1, 1, :33, 20:50] = True


@pytest.fixture
def data(drawn_masks, tmp_path):
    labeled = locate_images(read_labeled(drawn_masks))
    return TrainingData(labeled, labeled.drop_labels(), store=LabelStore(tmp_path))


@pytest.fixture(autouse=True)
def fixed_cutmix(monkeypatch):
    boxes = iter(BOXES)
    monkeypatch.setattr(SegmentationTransforms, "sample_cutmix_masks", lambda self, like: next(boxes))


def build_method(name, **overrides):
    overrides |= {} if name in ("supervised", "three-stage") else {"pseudo.confidence": THRESHOLD}
    config = cucssod.config(task="segmentation", method=name, preset="paper", settings=SMALL_SETTINGS | overrides)
    method = BUILT_IN["segmentation"][name](config, Segmenter(config.model, num_classes=5))
    for model in filter(None, (method.student, getattr(method, "teacher", None))):
        torch.nn.init.normal_(model.head.classifier.weight, std=6)  # distinct models, each with confident pixels
        model.head.classifier.bias.data.zero_()
        model.head.last[0].bias.data.zero_()
    return method


def compute_logits(model, images, transform_features=lambda maps: maps, head=None):
    return F.interpolate(
        (head or model.head)(transform_features(model.extract_features(images))), images.shape[2:], mode="bilinear"
    )


def compute_labeled_loss(model, batch):
    return F.cross_entropy(
        compute_logits(model, batch["labeled"].stack_images()), batch["labeled"].get_masks(), ignore_index=255
    )


def compute_unlabeled_loss(student, labeler, batch, view, boxes=None, transform_features=lambda maps: maps):
    confidence, labels = compute_logits(labeler, batch["weak"].stack_images()).detach().softmax(1).max(1)
    images, valid = batch[view].stack_images(), batch["weak"].get_valid_pixel_mask()
    assert 0.02 < (confidence >= THRESHOLD).float().mean() < 0.98 and not valid.all()
    if boxes is not None:
        for values in (images.permute(0, 2, 3, 1), labels, confidence, valid):
            values[boxes] = values[[2, 0, 1]][boxes]
    cross_entropy = F.cross_entropy(compute_logits(student, images, transform_features), labels, reduction="none")
    return (cross_entropy * ((confidence >= THRESHOLD) & valid)).sum() / valid.sum()


def warp_labels(labels, weak, strong):
    """A grid of coordinates goes through the same geometric changes as the strong view."""
    sides = [views.images[0].shape[1] for views in (weak, strong)]
    first, second = (np.array([[2 / side, 0, -1], [0, 2 / side, -1], [0, 0, 1]]) for side in sides)
    strong_to_weak = first @ weak.matrices @ np.linalg.inv(strong.matrices) @ np.linalg.inv(second)
    grid = F.affine_grid(torch.tensor(strong_to_weak[:, :2]), [3, 1, sides[1], sides[1]], align_corners=False)
    return F.grid_sample(labels[:, None].double() - 255, grid, "nearest", align_corners=False)[:, 0].long() + 255


def assert_same_loss(method, losses, expected):
    actual, parameters = sum(losses.terms.values()), [p for p in method.student.parameters() if p.requires_grad]
    assert_close(actual, expected)
    gradients = (torch.autograd.grad(loss, parameters, materialize_grads=True) for loss in (actual, expected))
    assert_close(*gradients, atol=1e-3, rtol=1e-3)


def compute_reference_dice(logits, labels):
    probabilities, valid_labels = logits.softmax(1).permute(0, 2, 3, 1)[labels != 255], labels[labels != 255]
    pairs = [(probabilities[:, label], (valid_labels == label).float()) for label in range(5)]
    return sum(1 - (2 * p @ t + 1e-5) / (p @ p + t @ t + 1e-5) for p, t in pairs) / 5


@pytest.mark.parametrize("losses", [["cross-entropy"], ["cross-entropy", "dice"]])
def test_supervised(losses, data):
    method = build_method("supervised", **{"loss.labeled": losses})
    labeled, student = (batch := load_first_batch(method, data))["labeled"], method.student
    terms = [
        compute_labeled_loss(student, batch),
        compute_reference_dice(compute_logits(student, labeled.stack_images()), labeled.get_masks()),
    ]
    assert_same_loss(method, method.compute_supervised_losses(batch), sum(terms[: len(losses)]) / len(losses))


def test_fixmatch_with_dice_on_the_confident_pixels(data):
    method = build_method("fixmatch", **{"pseudo.loss": "dice"})
    batch, student = load_first_batch(method, data), method.student
    confidence, labels = compute_logits(student, batch["weak"].stack_images()).softmax(1).max(1)
    images, labels = (
        batch["strong"].stack_images(),
        labels.where((confidence >= THRESHOLD) & batch["weak"].get_valid_pixel_mask(), 255),
    )
    for values in (images.permute(0, 2, 3, 1), labels):
        values[BOXES[0]] = values[[2, 0, 1]][BOXES[0]]
    expected = (
        compute_labeled_loss(student, batch) + compute_reference_dice(compute_logits(student, images), labels)
    ) / 2
    assert_same_loss(method, method.compute_losses(batch), expected)


@pytest.mark.parametrize("name", ["fixmatch", "unimatch", "unimatch-v2"])
def test_smoothed_teacher_labels_are_warped_into_downscaled_strong_view(name, data):
    overrides = {"views.shrink": 0.75, "pseudo.source": "teacher", "pseudo.smoothing": 2, "pseudo.loss": "both"}
    method = build_method(name, **overrides)
    boxes, view = BOXES[0, :, :48, :48], method.get_strong_view_names()[0]
    batch = load_first_batch(method, data)
    weak, strong = batch["weak"], batch[view]
    confidence, labels = apply_pamr(
        compute_logits(method.teacher, weak.stack_images()).softmax(1), weak.stack_images(), 2
    ).max(1)
    labels = warp_labels(labels.where((confidence >= THRESHOLD) & weak.get_valid_pixel_mask(), 255), weak, strong)
    images, is_valid = strong.stack_images(), strong.get_valid_pixel_mask()
    for values in (images.permute(0, 2, 3, 1), labels, is_valid):
        values[boxes] = values[[2, 0, 1]][boxes]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SegmentationTransforms, "sample_cutmix_masks", lambda self, like: boxes)
        patch.setattr(
            unimatch_v2, "sample_complementary_masks", lambda count, channels, _: torch.ones(2 * count, channels)
        )
        actual = method.compute_losses(batch).terms[f"unlabeled_{view}"]
    logits = method.student(images)
    cross_entropy = F.cross_entropy(logits, labels, ignore_index=255, reduction="sum") / is_valid.sum()
    fraction = {"fixmatch": 1 / 2, "unimatch": 1 / 8, "unimatch-v2": 1 / 4}[name]
    assert_close(actual, fraction * (cross_entropy + compute_reference_dice(logits, labels)) / 2, rtol=2e-3, atol=0)


@pytest.mark.parametrize("name", BUILT_IN["segmentation"])
def test_every_method_trains_dpt_detail_stem(name, data):
    method = build_method(name, **{"model.detail": True})
    data.store.save_shard("masks-2", 0, {str(row): data.labeled.read_mask(row) for row in range(4)})
    update = method.build_stages(data)[-1].updates[0]
    sum(update.compute_losses(load_first_batch(method, data)).terms.values()).backward()
    stem = set(method.student.stem.parameters())
    assert len(stem) == 4 and stem < set(update.model.parameters()) and all(p.grad.any() for p in stem)


@pytest.mark.parametrize(
    ("fraction", "batch", "processes", "expected_count"), [(1, 4, 1, 4), (0.5, 4, 2, 2), (0.5, 4, 4, 4), (0.5, 1, 1, 1)]
)
def test_the_labelled_batch_may_be_smaller_after_the_burn_in(fraction, batch, processes, expected_count, data):
    method = build_method("fixmatch", **{"pseudo.labeled_share": fraction, "batch.labeled": batch})
    stages = method.build_stages(replace(data, processes=processes))
    assert [stage.streams["labeled"].count for stage in stages] == [batch, expected_count]


def test_stored_pseudo_labels_have_default_threshold_if_training_has_none():
    method = build_method("fixmatch")
    assert method.build_pseudo_label_thresholds().min_confidence == THRESHOLD
    method.settings = cucssod.config(method="fixmatch", preset="paper", settings={"pseudo.confidence": 0})
    assert method.build_pseudo_label_thresholds().min_confidence == 0.95


def test_self_labeling_student_has_all_gradients_in_bf16(data):
    """Autocast must not cache the casts of the forward pass without gradients."""
    model = {"backbone": {"name": "test_resnet", "pretrained": False}}
    config = cucssod.config(method="fixmatch", preset="paper", settings=SMALL_SETTINGS | {"model": model})
    method = BUILT_IN["segmentation"]["fixmatch"](config, Segmenter(config.model, num_classes=5))
    with torch.autocast("cpu", torch.bfloat16):
        loss = sum(method.compute_losses(load_first_batch(method, data)).terms.values())
    loss.backward()
    assert [name for name, p in method.student.named_parameters() if p.requires_grad and p.grad is None] == []


@pytest.mark.parametrize("source", ["student", "teacher"])
def test_fixmatch(source, data):
    method = build_method("fixmatch", **{"pseudo.source": source})
    batch, student = load_first_batch(method, data), method.student
    strong = compute_unlabeled_loss(student, getattr(method, source), batch, "strong", BOXES[0])
    assert_same_loss(method, method.compute_losses(batch), (compute_labeled_loss(student, batch) + strong) / 2)


@pytest.mark.parametrize(
    ("views", "dropout", "weights"), [(2, 0.5, (0.25, 0.25, 0.5)), (1, 0.5, (0.5, 0, 0.5)), (2, 0, (0.5, 0.5, 0))]
)
def test_unimatch_uniperb_and_dusperb(views, dropout, weights, data):
    method = build_method("unimatch", unimatch={"strong_views": views, "feature_dropout": dropout})
    batch, student = load_first_batch(method, data), method.student
    terms = [
        compute_unlabeled_loss(student, student, batch, f"strong_{k + 1}", BOXES[k]) if k < views else 0 for k in (0, 1)
    ]
    torch.manual_seed(1)
    terms.append(
        compute_unlabeled_loss(
            student, student, batch, "weak", transform_features=lambda maps: [F.dropout2d(m, 0.5) for m in maps]
        )
    )
    expected = (
        compute_labeled_loss(student, batch) + sum(w * term for w, term in zip(weights, terms, strict=True))
    ) / 2
    torch.manual_seed(1)
    assert_same_loss(method, method.compute_losses(batch), expected)


def test_unimatch_v2(data):
    method = build_method("unimatch-v2")
    batch, student, channels = load_first_batch(method, data), method.student, method.student.backbone.channels[0]
    torch.manual_seed(1)
    first, second = unimatch_v2.sample_complementary_masks(3, channels, "cpu").split(3)
    assert (first + second == 2).all()
    assert sorted(tuple(row.unique().tolist()) for row in first) == [(0, 2), (0, 2), (1,)]
    terms = [
        compute_unlabeled_loss(
            student, method.teacher, batch, f"strong_{k + 1}", BOXES[k], lambda maps, f=f: [m * f for m in maps]
        )
        for k, f in enumerate((first[..., None, None], second[..., None, None]))
    ]
    torch.manual_seed(1)
    assert_same_loss(method, method.compute_losses(batch), (compute_labeled_loss(student, batch) + sum(terms) / 2) / 2)


def test_three_stage(data):
    method = build_method("three-stage")
    data.store.save_shard("masks-2", 0, {str(row): data.labeled.read_mask(row) for row in range(len(data.labeled))})
    batch, student = load_first_batch(method, data), method.student
    labeled, weak, strong = batch["labeled"], batch["weak"], batch["strong"]

    warp_to_strong = partial(warp_labels, weak=weak, strong=strong)  # B of the paper
    teacher_labels = [
        compute_logits(method.teacher, v.stack_images()).argmax(1).masked_fill(~v.get_valid_pixel_mask(), 255)
        for v in (labeled, weak)
    ]
    images = torch.cat([labeled.stack_images(), strong.stack_images()])
    consistency = F.cross_entropy(
        compute_logits(student, images),
        torch.cat([teacher_labels[0], warp_to_strong(teacher_labels[1])]),
        ignore_index=255,
    )
    for auxiliary in method.auxiliaries:
        stored = torch.cat([labeled.get_masks(), warp_to_strong(weak.get_masks())])
        auxiliary_loss = F.cross_entropy(compute_logits(student, images, head=auxiliary), stored, ignore_index=255)
        expected = compute_labeled_loss(student, batch) + 0.25 * consistency + 0.25 * auxiliary_loss
        assert_same_loss(method, method.compute_losses(auxiliary, batch), expected)
        consistency = F.cross_entropy(
            compute_logits(student, images),
            torch.cat([teacher_labels[0], warp_to_strong(teacher_labels[1])]),
            ignore_index=255,
        )


@pytest.mark.parametrize("restart", [True, False])
def test_three_stage_rounds_use_expected_initial_weights_labeler_and_momenta(restart, data):
    method = build_method("three-stage", **{"rounds.restart": restart})
    _, first_masks, _, second_masks, last = method.build_stages(data)
    for label, model in enumerate((method.student, method.teacher)):
        model.head.classifier.bias.data[label] = 1e4
    assert [np.unique(stage.predict_shard([0])["0"]).tolist() for stage in (first_masks, second_masks)] == [[0], [1]]
    last.on_start()
    for model in (method.student, method.teacher):
        assert (model.head.classifier.bias[0] == 1e4) != restart and model.head.classifier.bias[1] != 1e4
    momenta = [last.get_ema_groups(step, 60_000)[0].momentum for step in (10_000, 30_000, 45_000)]
    assert momenta == [0.99, 0.995, 0.9975]


def test_stored_mask_loss_has_no_gradient_in_main_head_or_replaced_backbone_stage(data):
    settings = SMALL_SETTINGS | {"model": {"backbone": {"name": "test_resnet", "pretrained": False}}}
    config = cucssod.config(method="three-stage", preset="paper", settings=settings)
    method = BUILT_IN["segmentation"]["three-stage"](config, Segmenter(config.model, num_classes=5))
    data.store.save_shard("masks-2", 0, {str(row): data.labeled.read_mask(row) for row in range(4)})
    batch, network = load_first_batch(method, data), method.student.backbone.network
    parameters = [
        network.layer3[0].conv2.weight,
        network.layer4[0].conv2.weight,
        method.student.head.classifier[0].weight,
    ]
    for auxiliary, expected_has_gradient in zip(
        method.auxiliaries, ([True, False, False], [True, True, False]), strict=True
    ):
        gradients = torch.autograd.grad(
            method.compute_losses(auxiliary, batch).terms["stored_masks"], parameters, allow_unused=True
        )
        assert [gradient is not None for gradient in gradients] == expected_has_gradient


def test_cuc_is_the_variance_over_passes_with_dropped_channels_and_filters_pixels(data):
    method = build_method("fixmatch", cuc={"filter": True, "passes": 4, "max_uncertainty": 0.06})
    weak, student = (batch := load_first_batch(method, data))["weak"], method.student
    hidden = student.head.compute_hidden(student.extract_features(weak.images)).detach()
    torch.manual_seed(1)
    passes = [student.head.classifier(hidden * keep / 0.7).softmax(1) for keep in torch.rand(4, 8, 1, 1) < 0.7]
    variance = torch.stack(passes).var(0).gather(1, student.head.classifier(hidden).argmax(1, keepdim=True))
    confident = compute_logits(student, weak.stack_images()).softmax(1).amax(1) >= THRESHOLD
    expected = (
        weak.get_valid_pixel_mask() & confident & (F.interpolate(variance, (64, 64), mode="bilinear")[:, 0] < 0.06)
    )
    torch.manual_seed(1)
    pseudo, metrics = method.predict_pseudo_labels(batch)
    assert ((pseudo.labels != 255) != expected).sum() < 3 and 0 < metrics["pseudo/cuc"] < metrics["pseudo/confidence"]


@pytest.mark.parametrize(("emad", "head_momentum"), [(False, 0.996), (True, 0.5)])
def test_emad_gives_the_head_its_own_momentum(emad, head_momentum, data):
    method = build_method("unimatch-v2", **{"emad.enabled": emad})
    for value, model in enumerate((method.student, method.teacher)):
        for parameter in model.parameters():
            parameter.data.fill_(value)
    update_teacher(method.build_stages(data)[-1].get_ema_groups(5000, 40_000))
    assert method.teacher.head.classifier.bias[0] == pytest.approx(head_momentum)
    assert next(method.teacher.backbone.parameters()).flatten()[0] == pytest.approx(0.996)


@pytest.mark.parametrize(
    ("min_pixels", "expected_probabilities"), [(1, [0.2, 0.6]), (3, [0.2, 0.6, 0.8]), (9, [0.2, 0.6, 0.8, 0.9])]
)
def test_ohem_selects_hard_pixels_and_at_least_min_pixels(min_pixels, expected_probabilities):
    true_probabilities = torch.tensor([0.9, 0.2, 0.8, 0.1, 0.6])
    logits, labels = (
        torch.stack([true_probabilities, 1 - true_probabilities]).log().view(1, 2, 1, 5),
        torch.tensor([[[0, 0, 0, 255, 0]]]),
    )
    assert compute_ohem_loss(logits, labels, LossSettings(ohem_pixels=min_pixels)) == pytest.approx(
        -np.log(expected_probabilities).mean()
    )


def test_dice_loss_equals_manual_calculation():
    first = torch.tensor([0.8, 0.4, 0.5])
    logits, labels = torch.stack([first, 1 - first]).log().view(1, 2, 1, 3), torch.tensor([[[0, 1, 255]]])
    assert compute_dice_loss(logits, labels) == pytest.approx(
        1 - (1.6 / (0.64 + 0.16 + 1) + 1.2 / (0.04 + 0.36 + 1)) / 2, abs=1e-4
    )


@pytest.mark.parametrize("name", ["cross-entropy", "ohem", "dice"])
def test_a_batch_with_no_labelled_pixel_has_no_loss(name):
    terms = compute_labeled_losses(torch.randn(2, 3, 4, 4), torch.full((2, 4, 4), 255), LossSettings(labeled=[name]))
    assert terms[name] == 0


@pytest.mark.parametrize("name", BUILT_IN["segmentation"])
def test_step_has_no_host_synchronization_or_cpu_tensors(name, data):
    """Meta tensors have no values, and do not mix with the CPU's."""
    overrides = {"cuc.filter": True, "pseudo.smoothing": 1, "views.shrink": 0.75} if name == "fixmatch" else {}
    method = build_method(name, **overrides, **{"loss.labeled": ["ohem", "dice"]}).to("meta")
    data.store.save_shard("masks-2", 0, {str(row): data.labeled.read_mask(row) for row in range(4)})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SegmentationTransforms, "sample_cutmix_masks", CUTMIX_BOXES)
        patch.setattr(torch, "is_autocast_enabled", lambda kind: False)
        losses = method.build_stages(data)[-1].updates[0].compute_losses(load_first_batch(method, data, "meta"))
    assert {value.device.type for value in (losses.terms | losses.metrics).values()} == {"meta"}
