import copy
from contextlib import nullcontext

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

from cucssod.engine.ema import EmaGroup, get_weight_pairs, update_teacher
from cucssod.errors import InputError
from cucssod.models.attention import PlainAttention
from cucssod.models.backbone import Backbone
from cucssod.models.faster_rcnn.model import FasterRCNN
from cucssod.models.freezing import FoldedConv, fold_batch_norms
from cucssod.models.layers import Linear
from cucssod.models.pretrained import check_weights, fetch_weights
from cucssod.models.settings import BackboneSettings, DetectorSettings
from cucssod.structures import ImageBatch
from tests.helpers import create_random_images, make_image_batch


def randomize_batch_norms(network):
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor, low in ((module.weight, 0.5), (module.bias, -0.5), (module.running_mean, -0.5)):
                tensor.data.uniform_(low, low + 1)
            module.running_var.uniform_(0.5, 2)
    return network


@pytest.mark.parametrize("name", ["resnet18", "mobilenetv3_small_050", "test_efficientnet"])
def test_folded_batch_norm_equals_timm_in_values_and_gradients(name, tmp_path):
    save_file(randomize_batch_norms(timm.create_model(name)).state_dict(), weights := tmp_path / "weights.safetensors")
    overlay = {"file": str(weights)}
    reference = timm.create_model(name, True, pretrained_cfg_overlay=overlay, features_only=True).eval().double()
    backbone = Backbone(BackboneSettings(name=name), [8, 16, 32], weights).train().double()
    norm_count = sum(isinstance(module, nn.BatchNorm2d) for module in backbone.modules())
    assert sum(isinstance(module, FoldedConv) for module in backbone.modules()) == norm_count
    assert backbone.network.state_dict().keys() == reference.state_dict().keys()

    batch = torch.randn(2, 3, 64, 96, dtype=torch.float64)
    maps = backbone(batch), reference(batch)[-3:]
    assert_close(*maps)
    for outputs in maps:
        sum(output.square().mean() for output in outputs).backward()
    trainable = {name: p.grad for name, p in backbone.network.named_parameters() if p.requires_grad}
    assert trainable
    assert_close(trainable, {name: reference.get_parameter(name).grad for name in trainable})


def test_convolution_that_also_feeds_a_shortcut_is_not_folded():
    conv, norm = network = nn.ModuleList([nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)]).eval()
    fold_batch_norms(network, lambda: [norm(shared := conv(torch.zeros(1, 3, 2, 2))) + shared])
    assert type(conv) is nn.Conv2d


@pytest.mark.parametrize(("batch_norm", "norms_train"), [("frozen", False), ("live", True)])
def test_stem_and_first_stage_are_frozen(batch_norm, norms_train):
    network = Backbone(BackboneSettings(name="resnet18", batch_norm=batch_norm), [8, 16, 32]).train().network
    trainable = {name.split(".")[0] for name, parameter in network.named_parameters() if parameter.requires_grad}
    assert trainable == {"layer2", "layer3", "layer4"}
    assert network.layer3[0].bn1.training == network.layer3[0].bn1.weight.requires_grad == norms_train
    assert not network.layer1[0].bn1.training


def test_deep_copy_folds_its_own_batch_norm_statistics():
    original = Backbone(BackboneSettings(name="test_resnet"), [8, 16, 32]).requires_grad_(False)
    backbone_copy, batch = copy.deepcopy(original), torch.randn(1, 3, 64, 64)
    before = backbone_copy(batch)
    randomize_batch_norms(original)
    assert_close(backbone_copy(batch), before)
    backbone_copy.load_state_dict(original.state_dict())
    assert_close(backbone_copy(batch), original(batch))


@pytest.mark.parametrize("name", ["test_convnext", "test_vit", "swin_tiny_patch4_window7_224", "densenet121"])
def test_other_backbone_families_give_a_pyramid_for_any_image_size(name):
    detector = FasterRCNN(DetectorSettings(backbone=BackboneSettings(name=name)), num_classes=2)
    with torch.no_grad():
        features = detector.extract_features(make_image_batch((150, 90)))
    assert [level.shape[1:] for level in features.levels] == [
        (256, 24, 40), (256, 12, 20), (256, 6, 10), (256, 3, 5), (256, 2, 3)
    ]  # fmt: skip


def test_images_are_normalized_and_padded_with_the_mean():
    backbone, images = Backbone(BackboneSettings(name="resnet10t"), [32]), create_random_images((40, 20), (10, 33))
    mean, std = (torch.tensor(v).view(3, 1, 1) for v in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    expected = torch.zeros(2, 3, 64, 64)
    expected[0, :, :20, :40], expected[1, :, :33, :10] = ((image / 255 - mean) / std for image in images)
    assert_close(backbone.preprocess_images(ImageBatch.from_images(images)), expected)


def test_cached_weight_cast_is_invalidated_by_the_ema_update(monkeypatch):
    def interpolate_like_cuda(teacher, student, weight):  # as on CUDA, the tensors' versions are not incremented
        for teacher_tensor, student_tensor in zip(teacher, student, strict=True):
            teacher_tensor.data.lerp_(student_tensor, weight)

    monkeypatch.setattr(torch, "_foreach_lerp_", interpolate_like_cuda)
    layer, inputs = Linear(4, 3).requires_grad_(False), torch.randn(5, 4)
    with torch.autocast("cpu", torch.bfloat16):
        layer(inputs)
        update_teacher([EmaGroup(get_weight_pairs(layer, Linear(4, 3)), 0.5)])
        assert_close(layer(inputs), nn.functional.linear(inputs, layer.weight, layer.bias))


def test_failed_download_names_the_file_to_fetch():
    with pytest.raises(InputError, match=r"timm/resnet26.bt_in1k/resolve/main/model.safetensors.*--weights"):
        fetch_weights("resnet26.bt_in1k")


@pytest.mark.parametrize("name", ["nonsense", "resnet18.nonsense", "hf-hub:someone/model", "local-dir:somewhere"])
def test_names_outside_the_timm_registry_are_rejected(name):
    with pytest.raises(InputError, match="timm has no model"):
        Backbone(BackboneSettings(name=name), [32])


@pytest.mark.parametrize("file_model", ["test_convnext", "resnet18"])
def test_weights_with_missing_tensors_are_rejected(file_model, tmp_path):
    save_file(timm.create_model(file_model).state_dict(), weights := tmp_path / "other.safetensors")
    with pytest.raises(InputError, match=r"other\.safetensors"):
        check_weights(BackboneSettings(name="resnet34"), weights)
    check_weights(BackboneSettings(name=file_model), weights)


@pytest.mark.parametrize("options", [{}, {"dropout_p": 0.0, "attn_mask": None}, {"scale": 2.0}, {"is_causal": True}])
def test_plain_attention_equals_the_fused_kernel(options):
    inputs, results = torch.randn(3, 2, 4, 9, 8, requires_grad=True), []
    for mode in (PlainAttention(), nullcontext()):
        with mode:
            output = torch.nn.functional.scaled_dot_product_attention(*inputs, **options)
        results.append((output, torch.autograd.grad(output.square().sum(), inputs)))
    torch.testing.assert_close(*results)
    assert ("Stack" in results[0][0].grad_fn.name()) == (not any(options.values()))
