import hashlib
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cucssod.data.images import read_image, read_size
from cucssod.data.locate import locate_images
from cucssod.data.read import read_unlabeled
from cucssod.data.validation import find_first_copies, find_identical_files
from cucssod.errors import InputError
from tests.helpers import write_json


def save_image(path, size=(8, 6)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size).save(path)
    return str(path)


def read_image_list(path, *names):
    path.parent.mkdir(parents=True, exist_ok=True)
    return read_unlabeled(write_json(path, {"images": [{"id": i, "file_name": name} for i, name in enumerate(names)]}))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
def test_label_size_determines_whether_exif_rotation_is_applied(suffix, tmp_path):
    stored, exif, path = np.zeros((40, 60, 3), np.uint8), Image.Exif(), str(tmp_path / f"turned.{suffix}")
    stored[:16, :16], exif[0x0112] = 255, 6  # rotated clockwise: the top left moves to the top right
    Image.fromarray(stored).save(path, exif=exif)
    assert read_size(path) == (40, 60)
    upright = read_image(path, (40, 60))
    assert upright.shape == (60, 40, 3) and upright[4, -4, 0] > 200
    if suffix != "tiff":  # Pillow never shows a TIFF's stored pixels
        assert read_image(path, (60, 40))[4, 4, 0] > 200
    with pytest.raises(InputError, match=r"40 x 60.*120 x 80"):
        read_image(path, (120, 80))


@pytest.mark.parametrize(("mode", "suffix"), [("L", "png"), ("P", "png"), ("RGBA", "png"), ("CMYK", "jpg")])
def test_every_mode_becomes_rgb(mode, suffix, tmp_path):
    Image.new("RGB", (8, 6), (102,) * 3).convert(mode).save(path := tmp_path / f"image.{suffix}")
    np.testing.assert_allclose(read_image(str(path), (8, 6)), np.full((6, 8, 3), 102), atol=2)


def test_transparent_pixels_become_white(tmp_path):
    Image.fromarray(np.array([[[9, 9, 9, 255], [0, 200, 0, 0]]], np.uint8)).save(path := tmp_path / "cut out.png")
    assert read_image(str(path), (2, 1))[0].tolist() == [[9, 9, 9], [255, 255, 255]]


def test_sixteen_bits_are_scaled_not_clipped(tmp_path):
    Image.fromarray(np.array([[0, 13107, 65535]], np.uint16)).save(path := tmp_path / "deep.png")
    assert read_image(str(path), (3, 1))[0, :, 1].tolist() == [0, 51, 255]


@pytest.mark.parametrize(("low", "high", "hot_pixel"), [(29_000, 31_000, 31_000), (0, 4095, 65_535)])
def test_16_bit_contrast_is_robust_to_an_offset_and_a_hot_pixel(low, high, hot_pixel, tmp_path):
    ramp = np.linspace(low, high, 400).round().astype(np.uint16)[None].repeat(300, 0)
    ramp[0, 0] = hot_pixel
    Image.fromarray(ramp).save(path := tmp_path / "deep.png")
    row = read_image(str(path), (400, 300))[1, :, 0]
    assert len(np.unique(row)) >= 128 and (row[1:] >= row[:-1]).all()


@pytest.mark.parametrize("seed", range(3))
def test_identical_files_are_detected_without_hashing_distinct_ones(seed, tmp_path, monkeypatch):
    rng, paths, hashed_contents = (
        np.random.default_rng(seed),
        [str(tmp_path / f"{number}.bmp") for number in range(30)],
        [],
    )
    contents = [bytes([rng.integers(3)]) * 70_000 + bytes(rng.integers(2, size=rng.integers(2))) for _ in paths]
    contents[-1] = b"\x09" * 70_000
    for path, content in zip(paths, contents, strict=True):
        Path(path).write_bytes(content)
    sha256 = hashlib.sha256
    monkeypatch.setattr(hashlib, "sha256", lambda content: hashed_contents.append(content) or sha256(content))
    assert find_first_copies(paths).tolist() == list(map(contents.index, contents))
    assert find_identical_files(paths[6:], paths[:6]).tolist() == [content in contents[:6] for content in contents[6:]]
    assert contents[0] in hashed_contents and contents[-1] not in hashed_contents


@pytest.mark.parametrize(
    ("labels", "name", "image"),
    [
        ("data.json", "images/a.jpg", "images/a.jpg"),
        ("data.json", "images\\a.jpg", "images/a.jpg"),
        ("data.json", "a.jpg", "images/a.jpg"),
        ("data.json", "./images/a.jpg", "images/a.jpg"),
        ("labels/data.json", "../images/a.jpg", "images/a.jpg"),
        ("annotations/instances_val2017.json", "a.jpg", "val2017/a.jpg"),
        ("annotations/semi_supervised/instances_val2017.1@10-unlabeled.json", "a.jpg", "val2017/a.jpg"),
        ("annotations/instances_default.json", "a.jpg", "images/default/a.jpg"),
        ("data.json", "C:\\Users\\someone\\b.jpg", "deep/down/b.jpg"),
    ],
)
def test_images_are_located_in_default_directories(labels, name, image, tmp_path):
    save_image(tmp_path / "train2017" / "a.jpg")
    expected = save_image(tmp_path / image)
    assert locate_images(read_image_list(tmp_path / labels, name)).paths == [expected]


def test_external_images_require_an_image_directory(tmp_path):
    expected, dataset = (
        save_image(tmp_path / "photos" / "a.jpg"),
        read_image_list(tmp_path / "labels" / "data.json", "a.jpg"),
    )
    with pytest.raises(InputError, match=r"1 of 1 images were not found.*a\.jpg.*--images"):
        locate_images(dataset)
    assert locate_images(dataset, [tmp_path / "photos"]).paths == [expected]


def test_an_ambiguous_base_name_is_not_guessed(tmp_path):
    save_image(tmp_path / "day" / "a.jpg")
    save_image(tmp_path / "night" / "a.jpg")
    with pytest.raises(InputError, match="not found"):
        locate_images(read_image_list(tmp_path / "data.json", "/elsewhere/a.jpg"))


def test_directories_of_a_stale_path_disambiguate_equal_base_names(tmp_path):
    expected = [save_image(tmp_path / "photos" / directory / "a.jpg") for directory in ("night", "day")]
    assert (
        locate_images(read_image_list(tmp_path / "data.json", "/old/night/a.jpg", "D:\\old\\Day\\A.JPG")).paths
        == expected
    )


def test_directory_yields_its_readable_images_in_order(tmp_path, caplog):
    save_image(tmp_path / "sub" / "B.PNG", (5, 9))
    save_image(tmp_path / "a.jpg")
    for junk in ("._a.jpg", "notes.txt", "empty.jpg"):
        (tmp_path / junk).touch()
    dataset = locate_images(read_unlabeled(tmp_path))
    assert (dataset.file_names, dataset.sizes.tolist()) == (["a.jpg", "sub/B.PNG"], [[8, 6], [5, 9]])
    assert "empty.jpg" in caplog.text and "._a" not in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name themselves")
def test_non_utf8_file_name_is_rejected(tmp_path):
    save_image(tmp_path / "caf\udce9.jpg")
    with pytest.raises(InputError, match="Rename"):
        read_unlabeled(tmp_path)
