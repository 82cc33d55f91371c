import tomllib

import pytest

import cucssod
from cucssod.methods import BUILT_IN
from cucssod.presets import PRESET_NAMES
from cucssod.settings import flatten_table


def test_paper_preset_is_the_papers_recipe():
    settings = dict(flatten_table(cucssod.config(preset="paper").model_dump(mode="json")))
    paper = {
        "budget.steps": 180_000,
        "batch.labeled": 1,
        "batch.unlabeled": 4,
        "optimizer.name": "sgd",
        "optimizer.rate": 0.001,
        "optimizer.weight_decay": 1e-4,
        "model.backbone.name": "resnet50.tv_in1k",
        "model.pyramid.width": 256,
        "model.rpn.proposals": 1000,
        "model.roi.samples": 512,
        "model.roi.dropout": 0.3,
        "views.size": [1333, 800],
        "validation.hold_out": 0,
        "validation.keep": "final",
        "teacher.burn_in": 0,
        "teacher.momentum": 0.999,
        "teacher.keep": "student",
        "pseudo.weight": 4,
        "pseudo.class_score": 0.7,
        "pseudo.rpn_score": 0.9,
        "pseudo.max_jitter": 0.02,
        "cuc.dropout": 0.3,
        "cuc.passes": 10,
        "cuc.max_uncertainty": 0.05,
        "emad.head_momentum": 0.5,
    }
    assert {key: settings[key] for key in paper} == paper
    plain = cucssod.config(preset="paper", method="soft-teacher")
    assert (plain.pseudo.class_score, plain.model.roi.dropout) == (0.9, 0)


@pytest.mark.parametrize(
    ("task", "method", "preset"),
    [
        (task, name, preset)
        for task, methods in BUILT_IN.items()
        for name in methods
        for preset in PRESET_NAMES
        if (task, preset) != ("segmentation", "fast")
    ],
)
def test_printed_settings_are_complete_commented_and_read_back(task, method, preset, tmp_path):
    settings = cucssod.config(
        task=task, method=method, preset=preset, settings={"model.backbone.options": {"a": [1], "b": 'é"'}}
    )
    text = settings.to_toml()
    assert tomllib.loads(text) == settings.model_dump(mode="json")
    lines = text.splitlines()
    assert all(lines[row - 1].startswith("# ") for row, line in enumerate(lines) if line[:1].isalpha())
    (tmp_path / "run.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert cucssod.config(config=tmp_path / "run.toml") == settings


def test_set_overrides_the_file_which_overrides_the_preset(tmp_path):
    (file := tmp_path / "mine.toml").write_text("[optimizer]\nrate = 0.5\nwarmup = 0.5\n[budget]\nsteps = 7")
    settings = cucssod.config(preset="cpu", config=file, settings={"optimizer.rate": 0.25})
    assert (settings.optimizer.rate, settings.optimizer.warmup, settings.optimizer.name) == (0.25, 0.5, "muon")
    assert (settings.budget.steps, settings.budget.minutes) == (7, 0)


def test_config_file_cannot_import_code(tmp_path):
    (file := tmp_path / "theirs.toml").write_text('method = "this:Thing"')
    with pytest.raises(cucssod.InputError, match="never makes cucssod import"):
        cucssod.config(config=file)


@pytest.mark.parametrize(
    ("method", "architecture", "crop", "batch", "optimizer", "rates", "decay"),
    [
        ("fixmatch", "deeplabv3+", 321, 8, "sgd", (1e-3, 1e-2), 1e-4),
        ("unimatch", "deeplabv3+", 321, 8, "sgd", (1e-3, 1e-2), 1e-4),
        ("unimatch-v2", "dpt", 518, 16, "adamw", (5e-6, 2e-4), 0.01),
    ],
)
def test_paper_presets_for_masks_are_those_for_pascal_voc(method, architecture, crop, batch, optimizer, rates, decay):
    run = cucssod.config(method=method, preset="paper")
    assert (run.model.architecture, run.views.crop, run.views.scale) == (architecture, crop, (0.5, 2))
    assert (run.batch.labeled, run.batch.unlabeled, run.pseudo.confidence, run.teacher.burn_in) == (
        batch,
        batch,
        0.95,
        0,
    )
    own = run.optimizer
    assert (own.name, own.decay, own.warmup, own.weight_decay) == (optimizer, "poly", 0, decay)
    assert (own.rate * own.backbone_rate, own.rate) == pytest.approx(rates)
