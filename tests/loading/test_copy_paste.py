from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_area, box_iou

from cucssod.data.dataset import Annotations, Category, Dataset
from cucssod.data.images import read_image
from cucssod.loading.copy_paste import InstanceBank
from cucssod.loading.image_reader import ImageReader
from cucssod.loading.loader import DataSource, TrainingBatches
from cucssod.loading.settings import ViewSettings
from cucssod.loading.transforms import Augmenter

SETTINGS = ViewSettings(size=128, scale=(0.8, 1.2), stretch=1.4, flip=0, marked_flip=0.5, colors=["identity"], paste=4)


@pytest.fixture
def two_tone_dataset(tmp_path):
    """Ten images with one box each. The class's color channel is 255 in its left half and 150 in its right half."""
    labels, paths, xywh = [0] * 9 + [1], [], []
    for index, label in enumerate(labels):
        pixels, (x, y) = np.zeros((192, 256, 3), np.uint8), (20 * index, 15 * index)
        pixels[y : y + 40, x : x + 30, label], pixels[y : y + 40, x + 30 : x + 60, label] = 255, 150
        Image.fromarray(pixels).save(path := tmp_path / f"{index}.png")
        paths.append(str(path))
        xywh.append((x, y, 60, 40))
    classes, boxes = [Category(1, "red"), Category(2, "green")], Annotations.from_columns(range(10), labels, xywh)
    return Dataset(tmp_path, classes, paths, paths, np.tile((256, 192), (10, 1)), boxes, [], paths)


def iter_batches(dataset, settings=SETTINGS, start=0):
    source = DataSource(dataset, 2, {"view": Augmenter.make_labeled_view}, is_paste_source=True, paste_into="view")
    return (
        batch["view"]
        for batch in TrainingBatches({"s": source}, settings, torch.device("cpu"), (0,)).iter_from_step(start)
    )


def test_every_box_covers_its_object_and_every_visible_object_has_a_box(two_tone_dataset):
    fill_fractions, is_flag_correct, colored_count, unboxed_count = [], [], 0, 0
    for views in islice(iter_batches(two_tone_dataset), 60):
        targets = views.get_targets()
        for image_index, image in enumerate(views.images):
            unboxed = image.amax(0) > 75
            colored_count += unboxed.sum()
            for (x0, y0, x1, y1), label in zip(
                targets.xyxy[image_index][targets.mask[image_index]].round().int(),
                targets.labels[image_index][targets.mask[image_index]],
                strict=True,
            ):
                inside = image[label, y0:y1, x0:x1].float()
                fill_fractions.append(fill := (inside > 75).float().mean().item())
                if fill > 0.97:
                    left, right = inside.chunk(2, dim=1)
                    is_flag_correct.append((left.mean() < right.mean()) == views.is_flipped[image_index])
                unboxed[y0:y1, x0:x1] = False
            unboxed_count += unboxed.sum()
    assert len(fill_fractions) > 2.5 * 120
    assert np.median(fill_fractions) > 0.95 and min(fill_fractions) > 0.3
    assert unboxed_count < 0.03 * colored_count
    assert np.mean(is_flag_correct) > 0.99


@pytest.mark.parametrize("side", [0.3, 0.6, 0.95])
def test_copy_paste_leaves_a_large_object_visible_and_labeled(side, two_tone_dataset):
    large = replace(
        two_tone_dataset, boxes=Annotations.from_columns(range(10), [0] * 10, [(4, 4, 256 * side, 192 * side)] * 10)
    )
    region_count = 0
    for views in islice(iter_batches(large), 30):
        targets = views.get_targets()
        assert targets.mask[:, 0].all()
        for box, view in zip(targets.xyxy[:, 0], views._views, strict=True):
            iou = box_iou(box[None], pasted_regions := torch.tensor(view.pasted.regions).float())[0]
            assert (iou * (box_area(pasted_regions) + box_area(box[None])) / (1 + iou)).sum() <= 0.151 * box_area(
                box[None]
            )
            region_count += len(pasted_regions)
    assert region_count > 20


def test_classes_are_sampled_by_the_square_root_of_their_count(two_tone_dataset):
    bank, rng = InstanceBank(ImageReader(two_tone_dataset, SETTINGS, 1, cached_image_count=1)), np.random.default_rng(0)
    labels = [patch.labels[0] for _ in range(1000) for patch in bank.sample_patches(rng, 0)]
    assert (len(labels), np.mean(labels)) == (pytest.approx(2000, rel=0.1), pytest.approx(1 / (3 + 1), abs=0.03))


def test_two_datasets_give_the_same_patches_as_their_union(two_tone_dataset):
    halves = [
        ImageReader(two_tone_dataset.select_images(indices), SETTINGS, 1, cached_image_count=1)
        for indices in np.split(np.arange(10), [3])
    ]
    banks = [InstanceBank(*halves), InstanceBank(ImageReader(two_tone_dataset, SETTINGS, 1, cached_image_count=1))]
    actual, expected = (
        [patch.pixels for step in range(40) for patch in bank.sample_patches(np.random.default_rng(step), step)]
        for bank in banks
    )
    assert len(expected) > 40 and all(map(np.array_equal, actual, expected, strict=True))


def test_resumed_loader_pastes_the_same_patches(two_tone_dataset):
    uninterrupted = next(islice(iter_batches(two_tone_dataset), 3, None))
    resumed = next(iter_batches(two_tone_dataset, start=3))
    assert all(map(torch.equal, uninterrupted.images, resumed.images, strict=True))


def test_patches_that_exceed_the_cache_cost_about_one_decoding_per_step_and_are_all_sampled(
    two_tone_dataset, monkeypatch
):
    boxes = Annotations.from_columns(range(100), [0] * 100, [(50, 50, 60, 40)] * 100)
    paths = two_tone_dataset.paths * 10
    decoded = []
    large_dataset = Dataset(
        two_tone_dataset.source,
        two_tone_dataset.classes,
        paths,
        paths,
        np.tile(two_tone_dataset.sizes, (10, 1)),
        boxes,
        [],
        paths,
    )
    reader = ImageReader(large_dataset, SETTINGS, 1, cached_image_count=1, training=True)
    read_source_image = ImageReader.read_source_image
    monkeypatch.setattr("cucssod.loading.copy_paste.CACHE_BYTES", 10 * 3 * 108 * 72)  # ten patches
    monkeypatch.setattr(
        ImageReader, "read_source_image", lambda self, index: decoded.append(index) or read_source_image(self, index)
    )
    bank, rng = InstanceBank(reader), np.random.default_rng(0)
    patch_count = sum(len(bank.sample_patches(rng, step)) for step in range(100) for _ in range(8))
    assert patch_count > 1400 and len(decoded) < 150 and set(decoded) == set(range(100))


@pytest.mark.parametrize(("size", "decode_count"), [(32, 10), (256, 40)])
def test_downscaled_images_are_decoded_once(size, decode_count, two_tone_dataset, monkeypatch):
    reads = []
    monkeypatch.setattr("cucssod.loading.image_reader.read_image", lambda *args: reads.append(1) or read_image(*args))
    reader = ImageReader(two_tone_dataset, ViewSettings(size=size), 1, cached_image_count=1, training=True)
    for image_index in [*range(10)] * 4:
        pixels = reader.read_pixels(image_index)
        assert pixels.shape == (size * 3 // 4, size, 3)
        assert pixels.mean() == pytest.approx(np.mean(Image.open(two_tone_dataset.paths[image_index])), abs=0.1)
        pixels[:] = 0
    assert len(reads) == decode_count
