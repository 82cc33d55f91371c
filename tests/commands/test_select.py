import json

import numpy as np
import pytest
import timm
from PIL import Image
from safetensors.torch import save_file

import cucssod
from cucssod.models import image_encoder
from tests.helpers import CPU, ROOT, write_json

COLORS = {"red": (220, 30, 30), "green": (30, 220, 30), "blue": (30, 30, 220)}
STORED = ROOT / "tests" / "stored" / "v1"


@pytest.fixture
def weights(tmp_path, monkeypatch):
    """Return the weights of a tiny random transformer that replaces DINOv2. It separates colors."""
    monkeypatch.setattr(image_encoder, "ENCODER_NAME", "test_vit")
    save_file(timm.create_model("test_vit").state_dict(), path := tmp_path / "encoder.safetensors")
    return path


@pytest.fixture
def pool(tmp_path):
    rng = np.random.default_rng(0)
    for (name, color), image_count in zip(COLORS.items(), (8, 5, 3), strict=True):
        (tmp_path / "pool" / name).mkdir(parents=True)
        for index in range(image_count):
            pixels = (color + rng.integers(-20, 20, (30 + index, 40, 3))).astype(np.uint8)
            Image.fromarray(pixels).save(tmp_path / "pool" / name / f"{index}.png")
    return tmp_path / "pool"


def list_colors(names):
    return sorted(name.partition("/")[0] for name in names)


def test_select_copies_one_image_per_cluster_and_skips_a_damaged_file(cli, pool, weights):
    (pool / "damaged.png").write_bytes((pool / "red" / "0.png").read_bytes()[:200])
    arguments = ["select", pool, "--count", 3, "--out", pool / "out", "--weights", weights, "--json"]
    result = json.loads(cli(*arguments).stdout)
    assert list_colors(result["selected"]) == sorted(COLORS)
    assert (result["images"], result["skipped"], result["page"]) == (16, ["damaged.png"], None)
    for name in result["selected"]:
        assert (pool / "out" / "selected" / name).read_bytes() == (pool / name).read_bytes()
    assert "--overwrite" in cli(*arguments).stderr
    assert json.loads(cli(*arguments, "--overwrite").stdout) == result  # the copies have not joined the pool


def test_select_avoids_what_is_labeled_or_excluded(pool, weights, tmp_path):
    images = [{"id": i, "file_name": path.relative_to(pool).as_posix()} for i, path in enumerate(pool.glob("*/*"))]
    red_id, green_id = ([image["file_name"] for image in images].index(f"{name}/0.png") for name in ("red", "green"))
    box = {"id": 1, "image_id": red_id, "category_id": 1, "bbox": [1, 1, 9, 9]}
    coco = {"images": images, "annotations": [box], "categories": [{"id": 1, "name": "a"}]}
    excluded = write_json(pool / "excluded.json", {"images": [images[green_id]]})
    options = {"out": tmp_path / "out", "exclude": excluded, "weights": weights, **CPU}
    selected = cucssod.select(write_json(pool / "labels.json", coco), count=99, **options).selected
    assert list_colors(selected[:1]) == ["blue"]
    assert sorted([*selected, "red/0.png", "green/0.png"]) == sorted(image["file_name"] for image in images)


@pytest.mark.parametrize("run", ["run", "masks/run"])
def test_select_with_a_run_equals_uncertainty(run, tmp_path):
    result = cucssod.select(STORED / "images", count=3, run=STORED / run, out=tmp_path / "select", **CPU)
    expected = cucssod.uncertainty(STORED / run, STORED / "images", select=3, out=tmp_path / "uncertainty", **CPU)
    assert result.selected == expected.selected and result.page.is_file()
    assert sorted(path.name for path in result.directory.glob("*.jpg")) == sorted(set(result.selected))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--count", 0], "--count 0"),
        (["--seed", -1], "--seed -1"),
        (["--weights", "missing"], "--weights missing: no such file"),
        (["--weights", STORED / "run" / "model.safetensors"], "not the weights of"),
        (["--weights", "file", "--run", "run"], "only one of the two"),
        ([], "--weights"),  # the tests are offline
    ],
)
def test_select_rejects_bad_options(cli, pool, weights, tmp_path, options, cause):
    result = cli("select", pool, "--count", 2, "--out", tmp_path / "out", *options)
    assert result.exit_code == 2 and cause in result.stderr and not (tmp_path / "out").exists()
