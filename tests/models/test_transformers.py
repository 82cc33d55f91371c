"""The adapter for transformers' detectors, with the library itself as the oracle."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torchvision.ops import box_convert
from transformers.image_transforms import get_size_with_aspect_ratio
from transformers.loss.loss_for_object_detection import HungarianMatcher

import cucssod
from cucssod.inference.model_file import load_detector, save_model
from cucssod.loading.settings import ViewSettings
from cucssod.models.settings import DropoutSettings
from cucssod.models.transformers.definition import ARCHITECTURES
from cucssod.models.transformers.loss import build_library_labels, wrap_loss_function
from cucssod.models.transformers.model import Queries
from cucssod.runs.initialization import initialize_pretrained_detector
from cucssod.structures import IGNORE_LABEL, ImageBatch, Targets
from tests.helpers import CPU, as_boxes, create_random_boxes, draw_scene, make_image_batch, read_json, write_json
from tests.models.tiny_transformers import CLASS_NAMES, SIDE, TINY_MODELS, save_tiny_model

MAIN_TYPES = ["detr", "rt_detr", "d_fine", "rf_detr"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("transformers")
    return {model_type: save_tiny_model(model_type, root / model_type, noise=0.1) for model_type in MAIN_TYPES}


def load_student(directory, classes=CLASS_NAMES):
    _, metadata = load_detector(Path(f"hf:{directory}"))
    return initialize_pretrained_detector(
        metadata.model, metadata.class_names if classes is CLASS_NAMES else classes, None, None
    )


@pytest.mark.parametrize("model_type", MAIN_TYPES)
def test_predictions_equal_the_library_pipeline(model_type, models, tmp_path):
    directory = models[model_type]
    network = transformers.AutoModelForObjectDetection.from_pretrained(directory).eval()
    processor, predictor = (
        transformers.AutoImageProcessor.from_pretrained(directory),
        cucssod.load(f"hf:{directory}", **CPU),
    )
    assert predictor.classes == ["N/A", "star", "cat", "N/A (3)", "Disc"]
    # RF-DETR's processor resizes without antialiasing and without rounding, so it is compared at its own size.
    for size in [(SIDE, SIDE)] if model_type == "rf_detr" else [(70, 51), (45, 90)]:
        image = draw_scene(1, size)
        with torch.no_grad():
            outputs = network(**processor(image, return_tensors="pt"))
        (expected,) = processor.post_process_object_detection(outputs, threshold=0, target_sizes=[size[::-1]])
        order, actual = expected["scores"].argsort(descending=True)[:5], predictor(image, min_score=0)
        np.testing.assert_allclose(actual.scores[:5], expected["scores"][order], atol=1e-4)
        np.testing.assert_allclose(actual.boxes[:5], expected["boxes"][order].numpy().clip(0, 2 * size), atol=0.01)
        assert actual.names[:5] == [predictor.classes[label] for label in expected["labels"][order]]


def test_floor_resize_equals_the_library():
    views = ViewSettings(size=(1333, 800), resize="floor")
    for width, height in np.random.default_rng(0).integers(100, 3000, (2000, 2)).tolist():
        expected = get_size_with_aspect_ratio((height, width), 800, 1333)
        if expected != (height, width):  # the library does not resize if the short side would stay the same
            assert views.get_resized_shape(width, height)[::-1] == expected


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_architecture_trains_and_reloads_without_its_source(model_type, tmp_path):
    assert TINY_MODELS.keys() == ARCHITECTURES.keys()
    source, metadata = load_detector(Path(f"hf:{save_tiny_model(model_type, tmp_path / 'source', noise=0.1)}"))
    student = initialize_pretrained_detector(metadata.model, metadata.class_names, None, None)
    save_model(tmp_path / "model.safetensors", student, metadata)
    shutil.rmtree(tmp_path / "source")
    images, (reloaded, _) = make_image_batch((96, 70), (60, 90)), load_detector(tmp_path / "model.safetensors")
    torch.testing.assert_close(
        vars(reloaded.extract_features(images)), vars(source.extract_features(images)), atol=1e-3, rtol=0
    )
    assert len(list(reloaded.parameters())) == len(list(source.parameters()))  # the same weights are tied

    groups = [list(nn.ModuleList(modules).parameters()) for modules in student.get_module_groups().values()]
    assert sorted(id(weight) for group in groups for weight in group) == sorted(map(id, student.parameters()))
    boxes = as_boxes(create_random_boxes(2, 3, side=50), labels=torch.tensor([[0, 1, IGNORE_LABEL]] * 2))
    targets = Targets.from_boxes(boxes, torch.rand(2, 3))
    student.train().compute_losses(student(images, targets), targets)["set_prediction"].backward()
    for group in (groups[0], groups[2]):
        assert 0 < nn.utils.get_total_norm([weight.grad for weight in group if weight.grad is not None]) < torch.inf


@pytest.mark.parametrize("model_type", MAIN_TYPES)
def test_loss_equals_the_library_loss(model_type, models):
    student, images = load_student(models[model_type]).train(), make_image_batch((SIDE, SIDE), (SIDE, SIDE))
    network = transformers.AutoModelForObjectDetection.from_pretrained(models[model_type]).train()
    processor = transformers.AutoImageProcessor.from_pretrained(models[model_type])
    boxes = as_boxes(
        create_random_boxes(2, 3, side=70), torch.tensor([[True] * 3, [False] * 3]), torch.randint(5, (2, 3))
    )
    labels = [
        {
            "class_labels": boxes.labels[index, :count],
            "boxes": box_convert(boxes.xyxy[index, :count] / SIDE, "xyxy", "cxcywh"),
        }
        for index, count in enumerate([3, 0])
    ]
    torch.manual_seed(1)
    expected = network(**processor(list(images.pixels), return_tensors="pt"), labels=labels).loss
    torch.manual_seed(1)
    targets = Targets.from_boxes(boxes)
    actual = student.compute_losses(student(images, targets), targets)["set_prediction"]
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)


def test_class_weights_and_ignore_regions_equal_a_weighted_cross_entropy(models):
    network = transformers.AutoModelForObjectDetection.from_pretrained(models["detr"])
    first, second, region = [0.1, 0.1, 0.3, 0.3], [0.6, 0.6, 0.8, 0.8], [0.5, 0.5, 1.0, 1.0]
    # The queries are: on each object, on the first object again, and inside and outside the ignore region.
    xyxy = torch.tensor([[first, second, [0.1, 0.1, 0.4, 0.4], [0.85, 0.85, 0.95, 0.95], [0.5, 0.0, 0.9, 0.4]]]) + 0.01
    boxes = as_boxes(torch.tensor([[second, region, first]]), labels=torch.tensor([[1, IGNORE_LABEL, 2]]))
    targets = Targets.from_boxes(boxes, torch.tensor([[0.25, 1, 0.5]]))
    logits, cxcywh = torch.randn(1, 5, 6, requires_grad=True), box_convert(xyxy, "xyxy", "cxcywh").requires_grad_()
    labels = build_library_labels(targets)
    assert HungarianMatcher(1, 5, 2)({"logits": logits, "pred_boxes": cxcywh}, labels)[0][0].tolist() == [0, 1]

    loss, _, _ = wrap_loss_function(network.loss_function, targets)(logits, labels, "cpu", cxcywh, network.config)
    losses = F.cross_entropy(logits[0], torch.tensor([2, 1, 5, 5, 5]), reduction="none")
    expected = losses @ torch.tensor([0.5, 0.25, 0.1, 0, 0.1]) / (2 + 3 * 0.1)
    torch.testing.assert_close(torch.autograd.grad(loss, logits), torch.autograd.grad(expected, logits))


@pytest.mark.parametrize("model_type", ["detr", "d_fine"])
def test_classes_with_matching_names_keep_their_rows(model_type, models):
    source = transformers.AutoModelForObjectDetection.from_pretrained(models[model_type]).state_dict(prefix="network.")
    student = load_student(models[model_type], ["disc", "new", "star"])
    for name, actual in student.state_dict().items():
        if actual.shape == source[name].shape:
            assert torch.equal(actual, source[name])
        else:  # any fourth row is background
            assert torch.equal(actual[[0, 2, 3][: len(actual) - 1]], source[name][[4, 1, 5][: len(actual) - 1]])
            assert not any(torch.equal(actual[1], row) for row in source[name])


def test_prediction_does_not_depend_on_the_batch(models):
    detector, images = load_student(models["detr"]).eval(), make_image_batch((90, 70), (70, 96), (90, 70))
    together = detector.extract_features(images)
    for index, (width, height) in enumerate(images.sizes.int().tolist()):
        alone = detector.extract_features(ImageBatch.from_images([images.pixels[index, :, :height, :width]]))
        torch.testing.assert_close(vars(together[index : index + 1]), vars(alone), atol=1e-4, rtol=0)


def test_rescoring_selects_the_confident_query_of_each_box(models):
    xyxy = torch.tensor([[[0.0, 0, 10, 10], [0, 0, 10, 11], [0, 0, 10, 18]]])
    queries = Queries(xyxy, torch.tensor([[[0.01, 0.01], [0.9, 0.6], [0.1, 0.95]]]), xyxy)
    boxes = as_boxes(torch.tensor([[[0.0, 0, 10, 10], [50, 50, 60, 60]]]))
    actual_xyxy, probabilities = load_student(models["rt_detr"]).rescore_boxes(queries, boxes)
    assert actual_xyxy.tolist() == [[[0, 0, 10, 11], [50, 50, 60, 60]]]
    torch.testing.assert_close(probabilities, torch.tensor([[[0.6, 0.4, 0], [0, 0, 1]]]))


def test_class_uncertainty_equals_the_variance_under_dropout(models):
    detector = load_student(models["detr"]).eval().requires_grad_(False)
    boxes = detector.predict_boxes(detector.extract_features(make_image_batch((SIDE, SIDE))), 0)
    actual = detector.estimate_class_uncertainty(boxes, boxes.embeddings, DropoutSettings(passes=1000))
    passes = detector.network.class_labels_classifier(F.dropout(boxes.embeddings.expand(4000, -1, -1), 0.3)).softmax(2)
    torch.testing.assert_close(actual[0], passes.var(0).gather(1, boxes.labels.T)[:, 0], rtol=0.25, atol=0)


def test_box_heads_stay_in_fp32_under_autocast(models):
    detector = load_student(models["detr"]).eval()
    with torch.autocast("cpu"):
        assert detector.network(torch.randn(1, 3, SIDE, SIDE)).pred_boxes.dtype == torch.float32


def update_config(directory, **changes):
    write_json(directory / "config.json", read_json(directory / "config.json") | changes)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: update_config(path, model_type="bert"), "model_type='bert', which is not a trainable object"),
        (lambda path: update_config(path, decoder_layers=3), "lacks 26 tensors of a detr detector"),
        (lambda path: update_config(path, d_model=64), "transformers cannot load"),
        (lambda path: update_config(path, backbone_config=None, backbone="hf-hub:a/b"), "timm has no model"),
        (lambda path: (path / "config.json").write_text("[1"), "is not a JSON object"),
        (lambda path: (path / "config.json").unlink(), "has no config.json"),
        (lambda path: (path / "preprocessor_config.json").unlink(), "has no preprocessor_config.json"),
        (lambda path: (path / "model.safetensors").rename(path / "pytorch_model.bin"), "can run code"),
        (lambda path: (path / "model.safetensors").write_bytes(b"x"), "transformers cannot load"),
    ],
)
def test_unusable_directory_is_rejected(damage, message, models, tmp_path):
    damage(directory := shutil.copytree(models["detr"], tmp_path / "model"))
    with pytest.raises(cucssod.InputError, match=message):
        cucssod.load(f"hf:{directory}", **CPU)


def test_code_in_a_model_directory_is_not_run(models, tmp_path):
    directory = shutil.copytree(models["detr"], tmp_path / "model")
    (directory / "custom.py").write_text("raise SystemExit('The custom code was run.')")
    auto_map = dict.fromkeys(["AutoConfig", "AutoModelForObjectDetection", "AutoImageProcessor"], "custom.Model")
    update_config(directory, auto_map=auto_map, attn_implementation="custom")
    write_json(path := directory / "preprocessor_config.json", read_json(path) | {"auto_map": auto_map})
    detector, metadata = load_detector(Path(f"hf:{directory}"))
    assert type(detector.network) is transformers.DetrForObjectDetection
    assert "custom" not in json.dumps(json.loads(metadata.model.transformers.definition))


@pytest.mark.parametrize("run", ["hf:nobody/nothing", "hf:", "hf:not an id"])
def test_unknown_id_exits_with_2(run, cli, tmp_path):
    result = cli("predict", run, tmp_path, "--out", tmp_path / "out")
    assert result.exit_code == 2 and "Check the id" in " ".join(result.output.split())


def test_missing_extra_is_named(models, monkeypatch):
    monkeypatch.setattr("cucssod.models.transformers.definition.find_spec", lambda name: None)
    with pytest.raises(cucssod.InputError, match=r"pip install '\.\[transformers\]'"):
        cucssod.load(f"hf:{models['detr']}", **CPU)
