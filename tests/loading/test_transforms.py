from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torchvision.ops import masks_to_boxes

import cucssod
from cucssod.data.dataset import Annotations, Dataset
from cucssod.loading.batch import AugmentedBatch
from cucssod.loading.settings import ViewSettings
from cucssod.loading.transforms import COLOR_TRANSFORMS, Augmenter, View
from tests.helpers import as_boxes

GEOMETRY_ONLY = ViewSettings(size=400, colors=("identity",), erase_patches=0, stretch=1.3, degrees=20)


def find_bright_box(view):
    return masks_to_boxes(view.pixels[:1] > 190)[0] + torch.tensor([0, 0, 1, 1])


@pytest.mark.parametrize("reduction", [1, 2])
@pytest.mark.parametrize("seed", range(24))
def test_boxes_follow_their_pixels_from_image_to_weak_to_strong_view(seed, reduction):
    pixels = torch.full((240 // reduction, 320 // reduction, 3), 125, dtype=torch.uint8)
    pixels[80 // reduction : 120 // reduction, 120 // reduction : 180 // reduction] = 255
    image, annotations = View.from_pixels(pixels, (320, 240)), [Annotations.from_columns([0], [0], [[120, 80, 60, 40]])]
    augmenter = Augmenter(GEOMETRY_ONLY, np.random.default_rng(seed), 1)
    weak_view, strong_view = augmenter.make_weak_view(image), augmenter.make_strong_view(image)
    weak, strong = AugmentedBatch([weak_view], [0], annotations), AugmentedBatch([strong_view], [0], annotations)

    assert_close(weak.get_targets().xyxy[0, 0], find_bright_box(weak_view), atol=1, rtol=0)
    # Resampling rounds the corners of a rotated or sheared box.
    assert_close(
        weak.transform_boxes(weak.get_targets(), to=strong).xyxy[0, 0], find_bright_box(strong_view), atol=3.5, rtol=0
    )
    assert_close(weak.to_original(weak.get_targets()).xyxy[0, 0], torch.tensor([120.0, 80, 180, 120]))


def test_box_that_leaves_the_view_is_masked():
    pixels = torch.zeros(3, 50, 50, dtype=torch.uint8)
    unshifted = AugmentedBatch([View(pixels, np.eye(3), (50, 50))])
    shifted = AugmentedBatch([View(pixels, np.array([[1, 0, 20], [0, 1, 0], [0, 0, 1]]), (50, 50))])
    transformed = unshifted.transform_boxes(as_boxes(torch.tensor([[[35.0, 0, 45, 10], [20, 0, 40, 10]]])), to=shifted)
    assert transformed.mask.tolist() == [[False, True]]
    assert transformed.xyxy[0, 1].tolist() == [40, 0, 50, 10]


@pytest.mark.parametrize("seed", range(12))
def test_augmentation_does_not_mutate_the_shared_image(seed):
    pixels = torch.randint(0, 256, (48, 64, 3), dtype=torch.uint8)
    before = pixels.clone()
    augmenter = Augmenter(ViewSettings(size=64, scale=(1, 1), flip=0), np.random.default_rng(seed), 1)
    augmenter.make_strong_view(View.from_pixels(pixels, (64, 48)))
    assert torch.equal(pixels, before)


@pytest.mark.parametrize("name", COLOR_TRANSFORMS)
@pytest.mark.parametrize("level", [1, 9])
def test_color_transforms_equal_pillow(name, level):
    from PIL import Image, ImageEnhance, ImageOps

    pixels = torch.randint(30, 200, (40, 50, 3), dtype=torch.uint8)
    image, factor = Image.fromarray(pixels.numpy()), {1: 0.28, 9: 1.72}[level]
    expected = {
        "identity": image,
        "autocontrast": ImageOps.autocontrast(image),
        "equalize": ImageOps.equalize(image),
        "saturation": ImageEnhance.Color(image).enhance(factor),
        "contrast": ImageEnhance.Contrast(image).enhance(factor),
        "brightness": ImageEnhance.Brightness(image).enhance(factor),
        "sharpness": ImageEnhance.Sharpness(image).enhance(factor),
        "solarize": ImageOps.solarize(image, {1: 25, 9: 230}[level]),
        "posterize": ImageOps.posterize(image, {1: 4, 9: 1}[level]),
    }[name]
    actual = COLOR_TRANSFORMS[name](pixels.permute(2, 0, 1), level).permute(1, 2, 0)
    assert np.abs(actual.numpy().astype(int) - np.asarray(expected)).max() <= 2


def test_default_size_scales_the_short_side_and_limits_the_long_side():
    settings = ViewSettings()
    assert [settings.get_resized_shape(640, 480, factor) for factor in (0.5, 1, 1.5)] == [
        (533, 400),
        (1067, 800),
        (1333, 1000),
    ]
    assert ViewSettings(size=320).get_resized_shape(480, 640, 1.5) == (360, 480)


@pytest.mark.parametrize(("box_side", "size"), [(900, 160), (75, 320), (40, 448)])
def test_auto_size_depends_on_the_small_boxes(box_side, size):
    boxes = Annotations.from_columns([0] * 5, [0] * 5, [[0, 0, side, side] for side in (5, box_side, 900, 900, 900)])
    labeled = Dataset(Path(), [], [1], ["a.jpg"], np.array([[1000, 900]]), boxes, [])
    assert ViewSettings(size="auto").resolve_auto_size(labeled).size == size
    assert ViewSettings(size=100).resolve_auto_size(labeled).size == 100


@pytest.mark.parametrize("preset", ["cpu", "gpu"])
def test_preset_color_transforms_preserve_the_dominant_channel(preset):
    settings = cucssod.config(preset=preset, device="cpu").views
    augmenter = Augmenter(settings, np.random.default_rng(0), 1)
    for dominant_channel, color in enumerate([(220, 40, 40), (40, 220, 120)]):
        pixels = torch.full((40, 30, 3), 20, dtype=torch.uint8)
        pixels[10:30, 5:25] = torch.tensor(color)
        for _ in range(100):
            center_pixel = augmenter.augment_colors(View.from_pixels(pixels, (30, 40))).pixels[:, 20, 15]
            assert (center_pixel < center_pixel[dominant_channel]).sum() == 2
