"""Reading a complete config file, such as a run's config.toml, with the meaning that it had when it was written.

A file is complete if it has every setting of its method, except those in `ADDED_SETTINGS`. No preset applies to it.
"""

from collections.abc import Iterator
from typing import Any

from cucssod.settings import ConfigModel, Table, merge_tables, unflatten_table

# The settings that some complete files of format 1 lack, with the values that reproduce the behavior of those files.
# Add each new setting here, and never change a value.
ADDED_SETTINGS: dict[str, Any] = {
    "task": "detection",
    "budget.auto_base_steps": 1000,
    "budget.auto_steps_per_labeled_image": 5,
    "budget.auto_steps_per_unlabeled_image": 0.25,
    "budget.auto_max_steps": 6000,
    "log.tensorboard": False,
    "model.backbone.frozen_maps": 0,
    "model.detail": False,
    "model.detections.refine": False,
    "model.detections.vote_iou": 1,
    "model.detector": "faster-rcnn",
    "model.encoder.blocks": [5, 8, 11],
    "model.encoder.enabled": False,
    "model.encoder.frozen_blocks": 6,
    "model.encoder.learning_rate_factor": 0.03,
    "model.encoder.name": "vit_small_patch14_dinov2.lvd142m",
    "model.encoder.stride": 16,
    "model.encoder.weights": "",
    "model.roi.mirror_weights": False,
    "model.transformers.class_rate": 10,
    "model.transformers.definition": "",
    "model.transformers.frozen_backbone": False,
    "model.transformers.name": "",
    "model.transformers.odds_factor": 1,
    "optimizer.max_gradient_norm": 0,
    "optimizer.momentum": 0.9,
    "rounds.after_steps": 400,
    "rounds.count": 0,
    "rounds.encoder": "vit_small_patch14_dinov2.lvd142m",
    "rounds.encoder_weights": "",
    "rounds.teacher": "",
    "rounds.ignore_score": 1,
    "rounds.jitter_penalty": 0,
    "rounds.tiles": False,
    "validation.near_duplicates": False,
    "views.aimed": 0,
    "views.auto_tile": 320,
    "views.fixed_shapes": False,
    "views.keep_hue": False,
    "views.largest_box": 0,
    "views.marked_flip": 0,
    "views.overhang": 0,
    "views.paste": 0,
    "views.pool_scale": [],
    "views.resize": "round",
    "views.shrink": 1,
    "views.strong_colors": 1,
    "views.tile": 0,
}


def list_missing_keys(settings_class: type[ConfigModel], table: object) -> Iterator[str]:
    """Yield the dotted keys of `settings_class` that `table` lacks."""
    table = table if isinstance(table, dict) else {}
    for name, field in settings_class.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, ConfigModel):
            yield from (f"{name}.{key}" for key in list_missing_keys(field.annotation, table.get(name)))
        elif name not in table:
            yield name


def upgrade_config(settings_class: type[ConfigModel], table: Table) -> Table | None:
    """Return `table` with the settings that were added since it was written, or None if it is not complete."""
    missing_keys = set(list_missing_keys(settings_class, table))
    if missing_keys - ADDED_SETTINGS.keys():
        return None
    return merge_tables(unflatten_table({key: ADDED_SETTINGS[key] for key in missing_keys}), table)
