import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageColor

import cucssod
from cucssod.inference import image_inputs
from cucssod.report.gallery import COLORS
from tests.helpers import CPU, ROOT, read_json

STORED = ROOT / "tests" / "stored" / "v1"
PIXELS = np.random.default_rng(0).integers(0, 256, (2, 20, 30, 3), np.uint8)
TENSOR = torch.from_numpy(PIXELS).permute(0, 3, 1, 2)


def convert_images(images):
    return image_inputs.predict_images(images, lambda dataset, sources: dataset.pixels)


@pytest.mark.parametrize(
    "batch",
    [
        PIXELS,
        PIXELS / 255,
        PIXELS.astype(np.float16),
        PIXELS.astype(np.int64),
        PIXELS.transpose(0, 3, 1, 2),
        PIXELS[..., ::-1].copy()[..., ::-1],
        np.pad(PIXELS, [(0, 0)] * 3 + [(0, 1)], constant_values=255),
        TENSOR,
        TENSOR.permute(0, 2, 3, 1),
        TENSOR.bfloat16(),
        (TENSOR / 255).requires_grad_(),
    ],
)
def test_every_layout_and_range_gives_the_same_pixels(batch):
    for images in (batch, list(batch), tuple(batch), iter(batch)):
        np.testing.assert_array_equal(convert_images(images), PIXELS)
    np.testing.assert_array_equal(convert_images(batch[1]), PIXELS[1])


def test_greyscale_and_ambiguous_layouts():
    for image in (PIXELS[0, ..., 0], PIXELS[0, ..., :1], TENSOR[0, :1], TENSOR[0, 0] / 255):
        np.testing.assert_array_equal(convert_images(image), PIXELS[0, ..., [0, 0, 0]].transpose(1, 2, 0))
    assert convert_images(np.zeros((3, 20, 4), np.uint8)).shape == (3, 20, 3)
    assert convert_images(torch.zeros(3, 20, 4)).shape == (20, 4, 3)
    assert convert_images([]) == convert_images(TENSOR[:0]) == []


def test_16_bit_array_equals_its_file(tmp_path):
    Image.fromarray(samples := PIXELS[0, ..., 0].astype(np.uint16) * 16).save(path := tmp_path / "image.png")
    np.testing.assert_array_equal(convert_images(samples), convert_images(path))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ((TENSOR / 255 - 0.45) / 0.22, "Do not normalize"),
        (TENSOR / 127.5 - 1, "Do not normalize"),
        (TENSOR - 120.0, "Do not normalize"),
        (np.full((20, 30), np.nan), "nan"),
        (PIXELS > 0, "dtype bool"),
        (np.zeros((5, 20, 30)), "1, 3 or 4 channels"),
        (np.zeros((0, 30, 3)), "1, 3 or 4 channels"),
        (PIXELS[None], "2 or 3 dimensions"),
        ([PIXELS], "2 or 3 dimensions"),
        (b"image.jpg", "not bytes"),
        ([None], "not NoneType"),
        (["missing.jpg"], "missing.jpg"),
    ],
)
def test_invalid_image_is_refused(image, message):
    with pytest.raises(cucssod.InputError, match=message):
        convert_images(image)


@pytest.mark.parametrize(
    ("run", "options", "fields"),
    [
        ("run", {"min_score": 0.1}, ["boxes", "scores", "class_ids", "uncertainties", "box_uncertainties"]),
        ("masks/run", {}, ["confidence", "uncertainty", "class_ids"]),
    ],
)
def test_batch_runs_together_and_equals_single_images(run, options, fields, monkeypatch):
    paths = sorted((STORED / "images").iterdir())
    images = [paths[0], Image.open(paths[1]).resize((200, 60)), np.asarray(Image.open(paths[2])), str(paths[3])]
    model, batch_sizes = cucssod.load(STORED / run, **CPU), []
    expected_results = [model(image, **options) for image in images]
    backbone = getattr(model._model, "network", model._model).backbone
    backbone.register_forward_pre_hook(lambda module, inputs: batch_sizes.append(len(inputs[0])))
    results = model(images, **options)
    assert sorted(batch_sizes) == [1, 3]
    monkeypatch.setattr(image_inputs, "MAX_CHUNK_PIXELS", 10_000)
    for result, expected in zip(results + model(images, **options), 2 * expected_results, strict=True):
        for name in fields:
            np.testing.assert_allclose(getattr(result, name), getattr(expected, name), atol=1e-3)
        assert result.names == [model.classes[class_id] for class_id in result.class_ids] != []


def test_detection_result_has_the_ids_of_its_labels_and_draws_its_boxes(trained, shapes):
    pixels = np.array(Image.open(shapes.pool / "0001.jpg").resize((1200, 900)))
    model, original = cucssod.load(trained.run, **CPU), pixels.copy()
    result, empty_result = model(pixels), model(pixels, min_score=0.9999999)
    pixels[:] = 0  # as a camera reuses its buffer
    ids = {category["name"]: category["id"] for category in read_json(shapes.labeled)["categories"]}
    assert result.category_ids.tolist() == [ids[name] for name in result.names] != []
    x0, y0, _, y1 = result.boxes[0].astype(int).tolist()
    assert result.plot().getpixel((x0, (y0 + y1) // 2)) == ImageColor.getrgb(COLORS[result.class_ids[0]])
    np.testing.assert_array_equal(empty_result.plot(), original)
    assert Image.open(io.BytesIO(result._repr_png_())).size == (960, 720)


def test_segmentation_result_colors_the_pixels_of_its_classes():
    result = cucssod.load(STORED / "masks" / "run", **CPU)(path := STORED / "images" / "0001.jpg")
    is_changed = (np.asarray(result.plot()) != np.asarray(Image.open(path))).any(axis=2)
    legend_height = 14 * np.count_nonzero(result.class_ids) + 1
    np.testing.assert_array_equal(is_changed[legend_height:], result.mask[legend_height:] > 0)
    assert is_changed[legend_height:].any() and Image.open(io.BytesIO(result._repr_png_())).size == (480, 480)
