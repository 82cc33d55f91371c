"""Near-duplicate detection on generated scenes, whose origin is the oracle."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from cucssod.data import duplicates
from cucssod.data.duplicates import compute_signatures, find_duplicate_images, group_duplicates
from tests.helpers import SHARED, add_noise, draw_scene, needs_shared

TRANSFORMS = {
    "sensor noise": lambda image: add_noise(image, seed=1),
    "half size": lambda image: image.reduce(2),
    "stretched": lambda image: image.resize((200, 200)),
    "darker": lambda image: ImageEnhance.Brightness(image).enhance(0.7),
    "grey": lambda image: image.convert("L"),
    "mirrored": ImageOps.mirror,
    "shifted": lambda image: image.crop((2, 2, *image.size)),
}


def save_images(directory, images, prefix="image"):
    paths = [str(directory / f"{prefix}{index}.jpg") for index in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        image.save(path, quality=80)
    return paths


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transformed_copies_match_and_other_scenes_do_not(transform, tmp_path):
    references = compute_signatures(save_images(tmp_path, [draw_scene(seed) for seed in range(20)], "reference"))
    queries = save_images(tmp_path, [TRANSFORMS[transform](draw_scene(seed)) for seed in range(10, 30)])
    assert find_duplicate_images(queries, references).tolist() == [True] * 10 + [False] * 10


def test_a_fixed_camera_with_moved_objects_gives_no_duplicates(tmp_path):
    frames = [add_noise(draw_scene(0), seed) for seed in range(12)]
    for index, frame in enumerate(frames):
        x, y = 15 + index % 4 * 36, 15 + index // 4 * 36
        ImageDraw.Draw(frame).rectangle((x, y, x + 11, y + 11), "white")
    paths = save_images(tmp_path, frames)
    assert group_duplicates(compute_signatures(paths), paths).tolist() == list(range(12))


@pytest.mark.parametrize("chunk_size", [7, 2048])
def test_groups_equal_the_scenes_in_any_order(chunk_size, tmp_path, monkeypatch):
    monkeypatch.setattr(duplicates, "CHUNK_SIZE", chunk_size)
    scenes = np.random.default_rng(0).integers(15, size=90).tolist()
    paths = save_images(tmp_path, [add_noise(draw_scene(scene), seed) for seed, scene in enumerate(scenes)])
    assert group_duplicates(compute_signatures(paths), paths).tolist() == list(map(scenes.index, scenes))


def test_flat_and_unreadable_images_match_only_their_copies(tmp_path):
    paths = save_images(tmp_path, [Image.new("L", (40, 30), level) for level in (0, 90, 90, 200)])
    (tmp_path / "broken.jpg").write_bytes(b"no image")
    paths += [str(tmp_path / "broken.jpg"), str(tmp_path / "missing.jpg"), str(tmp_path / "absent.jpg")]
    assert group_duplicates(compute_signatures(paths), paths).tolist() == [0, 1, 1, 3, 4, 5, 6]


def test_roboflow_copies_of_one_image_form_a_group(tmp_path):
    paths = [str(tmp_path / f"{stem}_jpg.rf.{index:032x}.jpg") for index, stem in enumerate("abab")]
    for seed, path in enumerate(paths):
        draw_scene(seed).save(path)
    assert group_duplicates(compute_signatures(paths), paths).tolist() == [0, 1, 0, 1]


@needs_shared
def test_known_duplicates_in_real_images_are_detected():
    paths = {path.stem: str(path) for path in sorted((SHARED / "clothes" / "images").iterdir())[550:1000]}
    groups = group_duplicates(compute_signatures(list(paths.values())), list(paths.values())).tolist()
    group_of = dict(zip(paths, groups, strict=True))
    assert group_of["0594"] == group_of["0722"] and group_of["0907"] == group_of["0990"]
    assert len(set(groups)) > len(groups) - 6
