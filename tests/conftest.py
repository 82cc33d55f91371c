import os

os.environ["HF_HUB_OFFLINE"] = "1"  # no test may download weights
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # the workers share the cores

from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

import cucssod
from cucssod.cli.app import app
from cucssod.data.formats.coco_writer import encode_coco
from cucssod.data.synthetic import SHAPES, draw_dataset
from tests.helpers import TINY, TINY_MASKS, read_json, write_json

TRAINING_FIXTURES = {"train", "trained", "segmenter"}


@pytest.hookimpl(tryfirst=True)  # before -m selects by marks
def pytest_collection_modifyitems(items):
    for item in items:
        if TRAINING_FIXTURES & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """Return synthetic datasets whose category ids start at 0 and have gaps."""
    root = tmp_path_factory.mktemp("shapes")
    for seed, (name, count) in enumerate({"labeled": 40, "pool": 24, "val": 16}.items()):
        path = root / f"{name}.json"
        path.write_bytes(encode_coco(draw_dataset(root / name, count, seed), path))
        coco, ids = read_json(path), {1: 0, 2: 5, 3: 17, 4: 90}
        for category in coco["categories"]:
            category["id"] = ids[category["id"]]
        for box in coco["annotations"]:
            box["category_id"] = ids[box["category_id"]]
        write_json(path, coco)
    return SimpleNamespace(root=root, labeled=root / "labeled.json", pool=root / "pool", val=root / "val.json")


@pytest.fixture(scope="session")
def large_pool(tmp_path_factory):
    """Return a directory with more images than one shard of a label stage holds."""
    draw_dataset(directory := tmp_path_factory.mktemp("large") / "pool", 80, seed=9)
    return directory


@pytest.fixture(scope="session")
def trained(shapes, tmp_path_factory):
    """Return a run that is trained long enough to give meaningful detections."""
    out = tmp_path_factory.mktemp("trained")
    settings = {"teacher.burn_in": 0.9, "batch.unlabeled": 4}
    return cucssod.train(shapes.labeled, shapes.pool, val=shapes.val, out=out, steps=600, settings=settings, **TINY)


@pytest.fixture
def cli():
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="session")
def drawn_masks(tmp_path_factory):
    root = tmp_path_factory.mktemp("masks")
    for seed, (name, count) in enumerate({"train": 24, "val": 12}.items()):
        draw_dataset(root / name / "images", count, seed, masks=root / name / "masks")
    (root / "classes.txt").write_text("\n".join(["background", *SHAPES]))
    return root


@pytest.fixture(scope="session")
def segmenter(drawn_masks, shapes, tmp_path_factory):
    """Return a run that separates shapes from their background."""
    out, settings = tmp_path_factory.mktemp("segmenter"), {"teacher.burn_in": 0.8, "pseudo.confidence": 0.7}
    return cucssod.train(drawn_masks, shapes.pool, val=drawn_masks, out=out, steps=200, settings=settings, **TINY_MASKS)
