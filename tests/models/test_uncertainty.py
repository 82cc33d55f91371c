import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torchvision.models.detection._utils import BoxCoder
from torchvision.ops import clip_boxes_to_image

from cucssod.models.faster_rcnn.model import FasterRCNN
from cucssod.models.faster_rcnn.uncertainty import sample_dropout_masks
from cucssod.models.settings import DropoutSettings, JitterSettings
from tests.helpers import as_boxes, build_tiny_settings, create_random_boxes, make_image_batch


@pytest.fixture
def detector_and_inputs():
    detector = FasterRCNN(build_tiny_settings(**{"model.roi.class_boxes": True}).model, 3).eval().requires_grad_(False)
    for layer in (detector.roi_head.classifier, detector.roi_head.regressor):
        torch.nn.init.normal_(layer.weight, std=0.2)
    features = detector.extract_features(make_image_batch((96, 96), (96, 96)))
    mask = torch.tensor([[True, False, True], [True, True, False]])
    boxes = as_boxes(create_random_boxes(2, 3, side=80), mask, torch.randint(3, (2, 3)))
    embeddings = detector.roi_head.embed_rois(features, boxes.xyxy.view(-1, 4), torch.arange(6) // 3).view(2, 3, -1)
    return detector, features, boxes, embeddings


def run_reference_head(head, features, boxes, image_index, after_first=lambda x: x, after_second=lambda x: x):
    hidden = after_first(head.embed_rois(features, boxes, torch.full((len(boxes),), image_index)))
    hidden = after_second(F.linear(hidden, head.second.weight, head.second.bias).relu())
    return [F.linear(hidden, layer.weight, layer.bias) for layer in (head.classifier, head.regressor)]


def test_cuc_equals_ten_plain_dropout_passes(detector_and_inputs):
    detector, features, boxes, embeddings = detector_and_inputs
    torch.manual_seed(1)
    first_masks, second_masks = sample_dropout_masks(detector.roi_head, DropoutSettings())
    torch.manual_seed(1)
    actual = detector.estimate_class_uncertainty(boxes, embeddings, DropoutSettings())

    for image_index, index in boxes.mask.nonzero().tolist():
        box, label = boxes.xyxy[image_index, index, None], boxes.labels[image_index, index]
        passes = [
            run_reference_head(detector.roi_head, features, box, image_index, first_masks[k].mul, second_masks[k].mul)[
                0
            ].softmax(1)[0, label]
            for k in range(10)
        ]
        mean = sum(passes) / 10
        assert_close(actual[image_index, index], sum((p - mean) ** 2 for p in passes) / 9)
    assert (actual[boxes.mask] > 0).all() and not actual[~boxes.mask].any()


def test_cuc_has_the_distribution_of_torch_dropout(detector_and_inputs):
    detector, features, boxes, embeddings = detector_and_inputs
    actual = torch.stack(
        [detector.estimate_class_uncertainty(boxes, embeddings, DropoutSettings()) for _ in range(600)]
    ).mean(0)
    dropout = torch.nn.Dropout(0.3)
    logits, _ = run_reference_head(detector.roi_head, features, boxes.xyxy[0, :1].expand(6000, -1), 0, dropout, dropout)
    assert_close(actual[0, 0], logits.softmax(1)[:, boxes.labels[0, 0]].var(), rtol=0.12, atol=0)


def test_jitter_equals_a_plain_loop_over_boxes(detector_and_inputs):
    detector, features, boxes, _ = detector_and_inputs
    torch.manual_seed(1)
    noise = torch.randn(10, 4)
    torch.manual_seed(1)
    actual = detector.estimate_box_uncertainty(features, boxes, JitterSettings())

    for image_index, index in boxes.mask.nonzero().tolist():
        x0, y0, x1, y1 = box = boxes.xyxy[image_index, index]
        copies = box + 0.06 * noise * torch.tensor([x1 - x0, y1 - y0] * 2)
        deltas = run_reference_head(detector.roi_head, features, copies, image_index)[1].view(10, 3, 4)[
            :, boxes.labels[image_index, index]
        ]
        refined = clip_boxes_to_image(BoxCoder((10, 10, 5, 5)).decode_single(deltas, copies), (96, 96))
        x0, y0, x1, y1 = refined.mean(0)
        assert_close(actual[image_index, index], (refined.std(0) / torch.tensor([x1 - x0, y1 - y0] * 2)).mean())


def test_masked_boxes_have_zero_uncertainty(detector_and_inputs):
    detector, features, boxes, embeddings = detector_and_inputs
    assert not detector.estimate_class_uncertainty(boxes.where(False), embeddings, DropoutSettings()).any()
    assert not detector.estimate_box_uncertainty(features, boxes.where(False), JitterSettings()).any()
