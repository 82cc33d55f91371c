"""Tests of the vision transformer beside the convolutional backbone."""

import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from timm.layers import PatchEmbed
from torch import nn

import cucssod
from cucssod.models.encoder import Encoder
from cucssod.models.export import copy_with_plain_layers
from cucssod.models.settings import EncoderSettings
from tests.helpers import TINY
from tests.onnx_runtimes import each_runtime, open_runtime

NAME = "test_vit"  # six blocks, with patches of 16 pixels


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    torch.manual_seed(0)
    save_file(timm.create_model(NAME).state_dict(), path := tmp_path_factory.mktemp("encoder") / "vit.safetensors")
    return path


@pytest.mark.parametrize("stride", [16, 32])
def test_features_are_the_normalized_outputs_of_the_selected_blocks(stride, weights):
    encoder = Encoder(EncoderSettings(name=NAME, blocks=(2, 5), frozen_blocks=2, stride=stride), weights)
    reference, batch = timm.create_model(NAME, dynamic_img_size=True).eval(), torch.randn(2, 3, 64, 96)
    reference.load_state_dict(load_file(weights))
    resized = F.avg_pool2d(batch, stride // 16)
    maps = reference.forward_intermediates(resized, [2, 5], intermediates_only=True)
    expected = torch.cat(
        [(m - m.mean(1, keepdim=True)) / (m.var(1, False, keepdim=True) + 1e-5).sqrt() for m in maps], 1
    )
    torch.testing.assert_close(encoder.encode_images(batch), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("frozen_blocks", "expected"), [(0, {0, 1, 2, 3, 4}), (3, {3, 4}), (12, set())])
def test_only_the_blocks_after_the_frozen_ones_are_trainable(frozen_blocks, expected, weights):
    encoder = Encoder(EncoderSettings(name=NAME, blocks=(1, 4), frozen_blocks=frozen_blocks), weights)
    names = [name for name, parameter in encoder.named_parameters() if parameter.requires_grad]
    assert {int(name.split(".")[3]) for name in names if ".blocks." in name} == expected


@pytest.mark.slow
def test_encoder_trains_at_its_own_learning_rate_and_reloads_without_its_weights_file(weights, shapes, tmp_path):
    copy = tmp_path / "vit.safetensors"
    copy.write_bytes(weights.read_bytes())
    encoder = {
        "enabled": True,
        "name": NAME,
        "weights": str(copy),
        "blocks": [2, 5],
        "frozen_blocks": 3,
        "learning_rate_factor": 0.1,
    }
    settings = {f"model.encoder.{key}": value for key, value in encoder.items()}
    settings |= {"optimizer.warmup": 0, "optimizer.weight_decay": 0}
    result = cucssod.train(shapes.labeled, out=tmp_path / "run", steps=1, settings=settings, **TINY)
    before, after = load_file(weights), load_file(result.run / "model.safetensors")
    changes = [
        (after[f"backbone.encoder.network.model.{key}"] - before[key]).abs().max().item()
        for key in ("blocks.2.mlp.fc1.weight", "blocks.3.mlp.fc1.weight")
    ]
    # The first step of AdamW moves a weight by the learning rate.
    assert changes == [0, pytest.approx(0.1 * 3e-3, rel=0.02)]
    copy.unlink()
    assert cucssod.evaluate(result.run, shapes.val).images == 16


@pytest.mark.slow
@each_runtime
def test_exported_transformer_counts_patches_of_14_pixels_exactly(runtime):
    class PatchGrid(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = PatchEmbed(None, 14, 3, 2, dynamic_img_pad=True)

        def forward(self, batch):
            return self.embedding(batch).reshape(*self.embedding.dynamic_feat_size(batch.shape[2:]), 2)

    model, sides = PatchGrid(), {2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}
    program = torch.onnx.export(copy_with_plain_layers(model), (torch.zeros(1, 3, 61, 93),), dynamic_shapes=(sides,))
    run_graph = open_runtime(runtime, program.model_proto.SerializeToString())
    for size in ((168, 336), (169, 97)):
        (grid,) = run_graph((batch := torch.randn(1, 3, *size)).numpy())
        torch.testing.assert_close(torch.tensor(grid), model(batch), atol=1e-4, rtol=0)
