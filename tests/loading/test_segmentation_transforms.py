from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

from cucssod.data.read import read_labeled
from cucssod.loading.batch import AugmentedBatch
from cucssod.loading.crop_settings import CropSettings
from cucssod.loading.segmentation_transforms import SegmentationTransforms, _apply_gaussian_blur
from cucssod.loading.transforms import COLOR_TRANSFORMS, Augmenter, View
from tests.data.masks import save_pairs, write_lines


@pytest.mark.parametrize("seed", range(12))
def test_masks_stay_aligned_with_pixels_in_weak_and_strong_views(seed, monkeypatch):
    """The image's red channel is its mask."""
    monkeypatch.setattr(
        "cucssod.loading.segmentation_transforms.COLOR_TRANSFORMS", {"identity": COLOR_TRANSFORMS["identity"]}
    )
    rng, settings = np.random.default_rng(seed), CropSettings(size=120, crop=(96, 80), cutout=0)
    mask = rng.integers(4, size=(4, 6), dtype=np.uint8).repeat(60, 0).repeat(50, 1)
    downscaled = torch.from_numpy(np.stack([80 * mask[::2, ::2], *np.zeros((2, 120, 150), np.uint8)], -1))
    augmenter = Augmenter(settings.to_view_settings(), rng, 1)
    weak = SegmentationTransforms(settings).make_weak_view(
        augmenter, replace(View.from_pixels(downscaled, (300, 240)), mask=mask)
    )
    weak, strong = (
        AugmentedBatch([weak]),
        AugmentedBatch([SegmentationTransforms(settings).apply_rand_augment(augmenter, weak)]),
    )
    assert torch.equal(weak.get_valid_pixel_mask(), weak.get_masks() != 255)
    for views, labels in ((weak, weak.get_masks()), (strong, weak.transform_masks(weak.get_masks(), to=strong))):
        red, green, _ = views.stack_images()[0]
        pixel_labels = (red / 80).round().where(green < 60, 255)
        assert labels.shape == (1, 80, 96) and (pixel_labels == labels[0]).float().mean() > 0.9


@pytest.mark.parametrize(("seed", "flip"), [(0, 0), (1, 0), (2, 0.5), (3, 0.5), (4, 0.5), (5, 0.5)])
def test_shrunk_strong_view_is_a_crop_of_the_weak_view_and_flipped_only_if_flip_is_enabled(seed, flip):
    colors = {"jitter": 0, "hue": 0, "greyscale": 0, "blur": 0}
    settings = CropSettings(size=120, crop=(100, 80), pool_scale=(1.5, 1.5), shrink=0.8, flip=flip, **colors)
    mask = (rng := np.random.default_rng(seed)).integers(4, size=(4, 6), dtype=np.uint8).repeat(60, 0).repeat(50, 1)
    view = replace(View.from_pixels(torch.from_numpy(80 * mask)[..., None].expand(-1, -1, 3), (300, 240)), mask=mask)
    weak = SegmentationTransforms(settings).make_weak_view(
        augmenter := Augmenter(settings.to_view_settings(), rng, 1), view
    )
    weak, strong = (
        AugmentedBatch([weak]),
        AugmentedBatch([SegmentationTransforms(settings).make_strong_view(augmenter, weak)]),
    )
    labels = weak.transform_masks(weak.get_masks(), to=strong)
    assert labels.shape == (1, 64, 80) and (labels != 255).all()
    assert ((strong.stack_images()[:, 0] / 80).round() == labels).float().mean() > 0.95
    assert weak.matrices[0, 1, 1] == pytest.approx(0.6, abs=0.01) and settings.to_view_settings().scale[1] >= 1.5
    assert 0.8 <= strong.matrices[0, 0, 0] / weak.matrices[0, 0, 0] * (-1 if flip else 1) <= 1


@pytest.mark.parametrize(("overhang", "fraction"), [(0, 1 / 61), (0.5, 21 / 101)])
def test_overhang_samples_borders_more_often_without_padding(overhang, fraction):
    settings = CropSettings(size=100, crop=40, scale=(1, 1), flip=0, overhang=overhang)
    view = View.from_pixels(torch.zeros(100, 100, 3, dtype=torch.uint8), (100, 100))
    augmenter = Augmenter(settings.to_view_settings(), np.random.default_rng(0), 1)
    views = AugmentedBatch([SegmentationTransforms(settings).make_labeled_view(augmenter, view) for _ in range(500)])
    corners = -views.matrices[:, :2, 2]
    assert [(corners == end).mean() for end in (0, 60)] == pytest.approx([fraction, fraction], abs=0.03)
    assert not views.stack_images().any()


def test_cutmix_boxes_have_the_papers_areas():
    area_fractions = (
        SegmentationTransforms(CropSettings()).sample_cutmix_masks(torch.zeros(400, 100, 100)).float().mean((1, 2))
    )
    assert (
        160 < (area_fractions > 0).sum() < 240
        and 0.017 < area_fractions[area_fractions > 0].min() < 0.04
        and 0.36 < area_fractions.max() <= 0.4
    )


def test_gaussian_blur_equals_pillow():
    pixels = torch.randint(0, 256, (3, 10, 12), dtype=torch.uint8).repeat_interleave(4, 1).repeat_interleave(4, 2)
    expected = np.array(Image.fromarray(pixels.permute(1, 2, 0).numpy()).filter(ImageFilter.GaussianBlur(1.5)), float)
    assert np.abs(_apply_gaussian_blur(pixels, 1.5).permute(1, 2, 0).numpy() - expected)[5:-5, 5:-5].max() < 6


def test_thin_structures_get_a_larger_size_and_left_right_classes_disable_flips(tmp_path):
    sizes = []
    for width in (120, 3):
        mask = np.zeros((900, 1200), np.uint8)
        for start in range(0, 900, 173):
            mask[start : start + width] = 1
        write_lines(tmp_path / str(width) / "classes.txt", ["background", "left_lane" if width == 3 else "leftover"])
        labeled = read_labeled(save_pairs(tmp_path / str(width), {"a": mask}))
        sizes.append(CropSettings(auto_sizes=(192, 2048), crop=192).resolve_auto_size(labeled))
    assert (sizes[0].size, sizes[0].crop, sizes[0].flip) == (192, (192, 144), 0.5)
    assert 600 < sizes[1].size <= 1200 and sizes[1].flip == 0


@pytest.mark.parametrize("name", ["LeftLung", "kidneyRight", "lane L"])
def test_one_mask_in_forty_determines_the_size_and_left_right_is_detected_in_any_spelling(name, tmp_path):
    masks = {f"{index:02}": np.zeros((300, 400), np.uint8) for index in range(40)}
    masks["17"][::37] = 1
    write_lines(tmp_path / "classes.txt", ["background", name])
    resolved = CropSettings(auto_sizes=(64, 2048)).resolve_auto_size(read_labeled(save_pairs(tmp_path, masks)))
    assert resolved.size > 300 and resolved.flip == 0


@pytest.mark.parametrize(("aimed", "min_fraction", "max_fraction"), [(0, 0, 0.1), (1, 0.95, 1)])
def test_aimed_crops_contain_small_regions_and_sample_classes_equally(aimed, min_fraction, max_fraction):
    mask = np.zeros((1200, 1600), np.uint8)
    mask[:100], mask[1190:, 1590:], mask[500:560, 300:360] = 255, 1, 2
    settings, rng = CropSettings(size=800, crop=64, scale=(0.8, 1.2), aimed=aimed), np.random.default_rng(0)
    view = replace(View.from_pixels(torch.zeros(600, 800, 3, dtype=torch.uint8), (1600, 1200)), mask=mask)
    views = [
        SegmentationTransforms(settings).make_labeled_view(Augmenter(settings.to_view_settings(), rng, 1), view)
        for _ in range(200)
    ]
    labels = AugmentedBatch(views).get_masks().flatten(1)
    first, second = ((labels == label).any(1).float().mean() for label in (1, 2))
    assert min_fraction <= first + second <= max_fraction and abs(first - second) < 0.2


def test_auto_size_ignores_the_background_class(tmp_path):
    mask = np.zeros((480, 480), np.uint8)
    for start in range(11, 480, 97):
        mask[start : start + 11] = 1
    size = CropSettings(auto_sizes=(128, 2048)).resolve_auto_size(read_labeled(save_pairs(tmp_path, {"a": mask}))).size
    downsampled = np.array(Image.fromarray(mask).resize((size // 2,) * 2, 0).resize((480, 480), 0))
    assert size < 480 and (downsampled & mask).sum() / (downsampled | mask).sum() >= 0.8


def test_color_augmentations_have_the_unimatch_probabilities_and_preserve_geometry():
    pixels = torch.randint(60, 200, (24, 32, 3), dtype=torch.uint8)
    view = View.from_pixels(pixels, (32, 24))
    augmenter = Augmenter(CropSettings().to_view_settings(), np.random.default_rng(0), 1)

    def measure_fractions(**overrides):
        """Return the fractions of the views that are changed and that are not grayscale."""
        views = [SegmentationTransforms(CropSettings(**overrides)).augment_colors(augmenter, view) for _ in range(300)]
        assert all((augmented.matrix == view.matrix).all() for augmented in views)
        stacked = torch.stack([augmented.pixels for augmented in views])
        return [
            (flags.flatten(1).any(1)).float().mean().item() for flags in (stacked != view.pixels, stacked.diff(dim=1))
        ]

    assert measure_fractions(greyscale=0, blur=0) == pytest.approx([0.8, 1], abs=0.06)
    assert measure_fractions(jitter=0, hue=0, blur=0) == pytest.approx([0.2, 0.8], abs=0.06)
    # A sigma near 0.1 does nothing.
    assert measure_fractions(jitter=0, hue=0, greyscale=0) == pytest.approx([0.47, 1], abs=0.08)


def test_cutout_erases_three_squares(monkeypatch):
    monkeypatch.setattr("cucssod.loading.segmentation_transforms.RAND_AUGMENT_OP_COUNT", 0)
    view = View.from_pixels(torch.zeros(200, 200, 3, dtype=torch.uint8), (200, 200))
    augmenter = Augmenter(CropSettings().to_view_settings(), np.random.default_rng(0), 1)
    erased = [
        SegmentationTransforms(CropSettings(cutout=10)).apply_rand_augment(augmenter, view).pixels[0].count_nonzero()
        for _ in range(20)
    ]
    assert max(erased) == np.median(erased) == 300 and not view.pixels.any()
