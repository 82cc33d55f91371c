import json

import numpy as np
import pytest

import cucssod
from cucssod.data.masks import IGNORE
from cucssod.data.read import read_labeled, read_unlabeled
from cucssod.errors import InputError
from tests.data.masks import NAMES, generate_masks, save_image, save_pairs, write_lines, write_sibling_layout
from tests.data.test_masks import assert_masks_equal

MASKS = generate_masks(0, count=3)
SETTINGS = ["train: images/train", "val: images/val", f"names: {json.dumps(NAMES)}"]
INSTANCE_IDS = np.arange(100, dtype=np.uint8).reshape(10, 10).repeat(8, 0).repeat(8, 1)


@pytest.mark.parametrize("data", ["", "data.yaml", "images/val"])
@pytest.mark.parametrize("masks_directory", ["", "annotations", "targets/v2"])
def test_ultralytics_semantic_dataset(data, masks_directory, tmp_path):
    write_lines(tmp_path / "data.yaml", [*SETTINGS, f"masks_dir: {masks_directory}"])
    for split, masks in {"train": generate_masks(1, count=2), "val": MASKS}.items():
        save_pairs(tmp_path, masks, f"images/{split}/{{}}.jpg", f"{masks_directory or 'masks'}/{split}/{{}}.png")
    assert_masks_equal(read_labeled(tmp_path / data, "val"), MASKS)
    assert cucssod.check(tmp_path / data).problems == []


@pytest.mark.parametrize("data", ["data.yaml", "masks"])
def test_ultralytics_label_mapping_is_applied(data, tmp_path):
    mapping = "label_mapping: {-1: ignore_label, 0: ignore_label, 9: 0, 3: 1, 2: 2, 1: 3}"
    write_lines(tmp_path / "data.yaml", [*SETTINGS, "masks_dir: masks", mapping])
    source_values = np.zeros(256, np.uint8)
    source_values[:4] = 9, 3, 2, 1
    save_pairs(tmp_path, MASKS, "images/train/{}.jpg", "masks/train/{}.png", source_values.__getitem__)
    assert_masks_equal(read_labeled(tmp_path / data), MASKS)


def test_ultralytics_masks_directory_that_does_not_exist_is_rejected(tmp_path):
    write_lines(tmp_path / "data.yaml", [*SETTINGS, "masks_dir: other"])
    save_pairs(tmp_path, MASKS, "images/train/{}.jpg", "masks/train/{}.png")
    with pytest.raises(InputError, match="Correct `masks_dir`"):
        read_labeled(tmp_path)


@pytest.mark.parametrize("list_name", ["train.txt", "splits/half/train.csv"])
@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("", "/home/user/my set/images/{0}.jpg /home/user/my set/masks/{0}.png"),
        ("# image mask", '"D:\\set\\images\\{0}.jpg"\t"D:\\set\\masks\\{0}.png"'),
        ("image_path,mask_path", "/images/{0}.jpg,masks/{0}.png,"),
        ("mask;image", "data/masks/{0}.png;data/images/{0}.jpg"),
    ],
)
def test_mask_list_with_foreign_paths_and_a_header(list_name, header, row, tmp_path):
    write_sibling_layout(tmp_path, MASKS)
    path = write_lines(tmp_path / list_name, [header, *map(row.format, MASKS)])
    assert_masks_equal(read_labeled(path), MASKS)


def test_mask_table_with_a_title_and_other_columns_defines_a_split(tmp_path):
    write_sibling_layout(tmp_path, generate_masks(0))
    rows = [f'{index},images/{name}.jpg,"masks/{name}.png",checked' for index, name in enumerate(MASKS)]
    write_lines(tmp_path / "train.csv", ["Survey,,,", ",,,", "id,image,mask,note", *rows])
    assert_masks_equal(read_labeled(tmp_path), MASKS)


def test_mask_list_does_not_resolve_to_another_split(tmp_path):
    write_sibling_layout(tmp_path, MASKS)
    path = write_lines(
        tmp_path / "list.txt", [f"/set/val/images/{name}.jpg /set/val/masks/{name}.png" for name in MASKS]
    )
    with pytest.raises(InputError, match="was not found"):
        read_labeled(path)


@pytest.mark.parametrize(
    "pattern",
    [
        "SegmentationObject/{}.png",
        "instances/{}.png",
        "instance_masks/{}.png",
        "images/{}_inst.png",
        "masks/{}_instanceIds.png",
    ],
)
def test_instance_masks_are_neither_images_nor_classes(pattern, tmp_path):
    write_sibling_layout(tmp_path, MASKS)
    for name in MASKS:
        save_image(tmp_path / pattern.format(name), INSTANCE_IDS)
    assert_masks_equal(dataset := read_labeled(tmp_path), MASKS)
    assert (dataset.unannotated_images, dataset.problems) == ([], [])
    assert read_unlabeled(tmp_path).file_names == [f"images/{name}.jpg" for name in MASKS]
    with pytest.raises(InputError, match="is an instance mask"):
        read_labeled(
            write_lines(tmp_path / "list.txt", [f"images/{name}.jpg {pattern.format(name)}" for name in MASKS])
        )


def test_dataset_under_a_directory_named_instances_is_read(tmp_path):
    write_sibling_layout(tmp_path / "instances", MASKS)
    write_lines(tmp_path / "README.md", ["text"])
    assert_masks_equal(read_labeled(tmp_path), MASKS)


def test_consecutive_values_without_a_class_list_are_rejected_as_instance_ids(tmp_path):
    masks = {f"{count}": np.minimum(INSTANCE_IDS, count) for count in range(1, 6)}
    with pytest.raises(InputError, match="instance ids"):
        read_labeled(save_pairs(tmp_path, masks))
    assert_masks_equal(read_labeled(tmp_path, classes=list("abcdef")), masks, list("abcdef"))


def write_cityscapes(root, label_ids, image_directory="leftImg8bit"):
    save_image(root / image_directory / "train/ulm/ulm_1_leftImg8bit.png", np.stack([label_ids] * 3, -1))
    save_image(root / "gtFine/train/ulm/ulm_1_gtFine_labelIds.png", label_ids)
    for kind in ("instanceIds", "instanceTrainIds", "color"):
        save_image(root / f"gtFine/train/ulm/ulm_1_gtFine_{kind}.png", INSTANCE_IDS)
    return root


def test_cityscapes_label_ids_map_to_the_benchmark_classes(tmp_path):
    dataset = read_labeled(write_cityscapes(tmp_path, np.array([[0, 7, 9, 11, 24, 26, 33]], np.uint8)))
    assert dataset.read_mask(0).tolist() == [[IGNORE, 0, IGNORE, 2, 11, 13, 18]]
    assert (len(dataset.classes), dataset.class_names[13], dataset.problems) == (19, "car", [])
    assert len(read_unlabeled(tmp_path)) == 1
    save_image(tmp_path / "gtFine/train/ulm/ulm_1_gtFine_labelTrainIds.png", np.full((1, 7), 2, np.uint8))
    assert read_labeled(tmp_path).read_mask(0).tolist() == [[2] * 7]


def test_cvat_cityscapes_export_uses_its_own_classes(tmp_path):
    write_cityscapes(tmp_path, np.array([[0, 1, 1]], np.uint8), "imgsFine/leftImg8bit")
    write_lines(tmp_path / "label_colors.txt", ["0 0 0 background", "250 50 83 crack"])
    dataset = read_labeled(tmp_path)
    assert (dataset.class_names, dataset.read_mask(0).tolist()) == (["background", "crack"], [[0, 1, 1]])


def test_predicted_masks_stay_pseudo_labels_in_any_layout_and_after_a_split(tmp_path):
    save_pairs(tmp_path, MASKS, mask="labels/masks/{}.png")
    listing = {
        "cucssod": {"format": 1, "model": {"step": 1}},
        "image_folder": "../images",
        "values": dict(enumerate(NAMES)),
        "colors": {},
        "pairs": [{"image": f"{name}.jpg", "mask": f"masks/{name}.png"} for name in MASKS],
    }
    write_lines(tmp_path / "labels" / "masks.json", [json.dumps(listing)])
    (split,) = cucssod.split(tmp_path / "labels", out=tmp_path / "splits", percents=[100]).splits
    for path in (tmp_path, tmp_path / "labels", split.labeled):
        assert_masks_equal(dataset := read_labeled(path), MASKS)
        assert dataset.pseudo_labeled
    assert not read_labeled(write_sibling_layout(tmp_path / "manual", MASKS)).pseudo_labeled


def test_unknown_line_above_background_is_rejected_as_a_possible_header(tmp_path):
    write_lines(save_pairs(tmp_path, MASKS) / "classes.txt", ["Klasse", *NAMES])
    with pytest.raises(InputError, match="'Klasse', may be a header or class 0"):
        read_labeled(tmp_path)
