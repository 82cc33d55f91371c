import numpy as np
import pytest
import torch
from PIL import Image

from cucssod.data.dataset import Annotations, Category, Dataset
from cucssod.loading.image_reader import ImageReader
from cucssod.loading.sampling import Sampler
from cucssod.loading.settings import ViewSettings
from cucssod.loading.tile_merge import merge_tile_detections
from cucssod.loading.tiling import build_covering_tiles, sample_training_tiles

AUTO_SETTINGS = ViewSettings(size="auto")


def build_dataset(sizes, xywh, image=None, paths=None):
    names = paths or [f"{index}.png" for index in range(len(sizes))]
    boxes = Annotations.from_columns(np.zeros(len(xywh)) if image is None else image, np.zeros(len(xywh)), xywh)
    return Dataset(None, [Category(1, "a")], names, names, np.array(sizes), boxes, [], names)


def build_random_dataset(seed, max_side):
    rng = np.random.default_rng(seed)
    sizes = np.array([(4000, 3000), (2100, 3900), (4000, 200)])
    image = rng.integers(3, size=60)
    sides = np.where(rng.random((60, 1)) < 0.7, 20, np.exp(rng.uniform(np.log(20), np.log(max_side), (60, 2))))
    sides = np.minimum(sides, sizes[image])
    return build_dataset(sizes, np.hstack([rng.random((60, 2)) * (sizes[image] - sides), sides]), image)


@pytest.mark.parametrize(
    ("image_side", "box_side", "size", "tile"),
    [(4000, 20, 3200, 320), (4000, 400, 256, 0), (4000, 120, 448, 0), (640, 6, 1280, 320), (200, 2, 448, 0)],
)
def test_auto_size_keeps_small_objects_detectable(image_side, box_side, size, tile):
    views = AUTO_SETTINGS.resolve_auto_size(
        build_dataset([(image_side, image_side * 3 // 4)], [(0, 0, box_side, box_side)])
    )
    assert (views.size, views.tile) == (size, tile)


def test_explicit_size_disables_tiling():
    assert ViewSettings(size=800).resolve_auto_size(build_dataset([(4000, 3000)], [(0, 0, 20, 20)])).tile == 0


@pytest.mark.parametrize("max_side", [21, 200, 2500])
@pytest.mark.parametrize("seed", range(3))
def test_merged_ground_truth_of_tiles_contains_every_complete_object(seed, max_side):
    dataset = build_random_dataset(seed, max_side)
    views = AUTO_SETTINGS.resolve_auto_size(dataset)
    tiles = build_covering_tiles(dataset, views)
    merged = merge_tile_detections(tiles, tiles.boxes, views)
    is_complete = np.isclose(merged.xywh, dataset.boxes.xywh[merged.id - 1], atol=0.01).all(axis=1)
    assert set(merged.id[is_complete]) == set(dataset.boxes.id)
    assert (merged.image == dataset.boxes.image[merged.id - 1]).all()
    assert is_complete.all() or max_side > 21


def test_half_of_the_training_tiles_contain_an_object():
    dataset = build_dataset([(4000, 3000)], [(3970, 10, 20, 20), (900, 900, 20, 20)])
    tiles = sample_training_tiles(dataset, AUTO_SETTINGS.resolve_auto_size(dataset), np.random.default_rng(0))
    assert 0.45 < np.mean(tiles.image_counts > 0) < 0.6
    assert (tiles.corners >= 0).all() and (tiles.corners + tiles.sizes <= (4000, 3000)).all()


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_tile_boxes_are_aligned_with_tile_pixels(suffix, tmp_path):
    pixels = np.zeros((1500, 2000, 3), np.uint8)
    pixels[700:740, 1200:1240] = 255
    Image.fromarray(pixels).save(path := tmp_path / f"a.{suffix}")
    dataset = build_dataset([(2000, 1500)], [(1200, 700, 40, 40)], paths=[str(path)])
    views = AUTO_SETTINGS.resolve_auto_size(dataset)
    tiles = sample_training_tiles(dataset, views, np.random.default_rng(0))
    reader = ImageReader(tiles, views, 1, cached_image_count=1)
    for tile_index, xyxy in zip(tiles.boxes.image, tiles.boxes.xyxy, strict=True):
        view = reader.make_view(tile_index, reader.read_pixels(tile_index), torch.device("cpu"))
        ys, xs = np.nonzero(view.pixels[0].numpy() > 128)
        bright_xyxy = np.array([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]) / np.tile(
            view.matrix.diagonal()[:2], 2
        )
        np.testing.assert_allclose(bright_xyxy, xyxy, atol=2)
    assert len(tiles.boxes) > 5


def test_epoch_samples_each_tile_once_and_a_chunk_needs_few_source_images():
    source_indices = np.repeat(np.arange(64), 100)
    sampler = Sampler(np.ones((len(source_indices), 2)), 4, 16, ("seed",), source_indices)
    chunks = [sampler.sample_chunk(index) for index in range(100)]
    assert sorted(np.concatenate(chunks).flatten()) == list(range(len(source_indices)))
    assert max(len(set(source_indices[chunk.flatten()])) for chunk in chunks) <= 10
