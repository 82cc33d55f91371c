"""Tests of model.encoder.enabled="auto"."""

import pytest
import timm
import torch
from safetensors.torch import save_file

import cucssod
from cucssod.data.read import read_labeled
from cucssod.engine.device import open_device_context
from cucssod.inference.model_file import read_metadata
from cucssod.models.pretrained import fetch_weights
from cucssod.runs import model_selection
from cucssod.runs.model_selection import select_model
from tests.helpers import TINY, stop_in


@pytest.fixture
def select_settings(shapes, monkeypatch):
    # A step of four images takes one second.
    monkeypatch.setattr(model_selection, "measure_image_seconds", lambda *_: 0.25)
    monkeypatch.setattr("cucssod.models.encoder.fetch_weights", lambda *_: shapes.labeled)

    def select_settings(settings, weights=None):
        run = cucssod.config(
            preset="cpu", settings={"views.auto_sizes": [192, 544], "views.auto_box_side": 100} | settings
        )
        with open_device_context("cpu", "fp32") as hardware:
            return select_model(run, read_labeled(shapes.labeled), weights, None, hardware)

    return select_settings


@pytest.mark.parametrize(
    ("minutes", "has_encoder", "size_factor"), [(40, True, 1), (39, False, 1), (3.2, False, 0.8), (1, False, 0.6)]
)
def test_shorter_budget_drops_the_encoder_and_then_lowers_the_size(
    minutes, has_encoder, size_factor, select_settings, shapes
):
    labeled = read_labeled(shapes.labeled)
    full_size = select_settings({}).views.resolve_auto_size(labeled).size
    run = select_settings({"budget.minutes": minutes})
    assert run.model.encoder.enabled is has_encoder and full_size > 320
    assert run.views.resolve_auto_size(labeled).size == pytest.approx(size_factor * full_size, abs=16)


def test_explicit_settings_are_unchanged(select_settings):
    assert select_settings({"budget.minutes": 1, "views.size": 512}).views.size == 512
    assert select_settings({"budget.minutes": 1, "model.encoder.enabled": True}).model.encoder.enabled is True


def test_local_weights_and_untrained_backbones_need_no_download(select_settings, monkeypatch):
    monkeypatch.setattr("cucssod.models.encoder.fetch_weights", pytest.fail)
    assert select_settings({"model.backbone.pretrained": False}).model.encoder.enabled is False
    assert select_settings({}, "resnet.safetensors").model.encoder.enabled is False
    encoder = select_settings({"rounds.encoder_weights": "vit.safetensors"}, "resnet.safetensors").model.encoder
    assert (encoder.enabled, encoder.weights) == (True, "vit.safetensors")


def test_failed_download_drops_the_encoder_with_a_warning(select_settings, monkeypatch, caplog):
    monkeypatch.setattr("cucssod.models.encoder.fetch_weights", fetch_weights)
    assert select_settings({"model.encoder.name": "test_vit2"}).model.encoder.enabled is False
    assert "model.encoder.weights" in caplog.text


@pytest.mark.slow
def test_choice_persists_in_resume_baseline_and_init(shapes, tmp_path):
    torch.manual_seed(0)
    save_file(timm.create_model("test_vit").state_dict(), vit := tmp_path / "vit.safetensors")
    backbone = timm.create_model("resnet10t", channels=[32, 48, 64, 64], stem_width=16)
    save_file(backbone.state_dict(), weights := tmp_path / "resnet.safetensors")
    settings = {"model.encoder.name": "test_vit", "model.encoder.blocks": [5], "model.encoder.enabled": "auto"}
    settings |= {"model.backbone.pretrained": True, "batch.labeled": 2, "batch.unlabeled": 2, "rounds.count": 1}
    settings |= {"rounds.encoder": "test_vit", "rounds.encoder_weights": str(vit)}
    options = TINY | {"settings": settings, "steps": 2, "val": shapes.val}
    first = {"out": tmp_path / "run", "weights": weights, "resume": True}
    with pytest.raises(cucssod.Interrupted):
        cucssod.train(shapes.labeled, shapes.pool, watch=stop_in("burn-in"), **first, **options)
    run = cucssod.train(shapes.labeled, shapes.pool, baseline=True, **first, **options).run
    continued = cucssod.train(shapes.labeled, out=tmp_path / "continued", init=run, **options).run
    for directory in (run, run / "baseline", continued):
        encoder = read_metadata(directory / "model.safetensors").model.encoder
        assert (encoder.enabled, encoder.weights) == (True, "")
