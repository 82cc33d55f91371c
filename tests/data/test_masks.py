import random
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import cucssod
from cucssod.data.formats.label_map import read_label_map_file
from cucssod.data.locate import locate_images
from cucssod.data.masks import IGNORE, encode_color_key, get_voc_palette
from cucssod.data.read import read_labeled, read_unlabeled, read_with_any_labels
from tests.data.masks import (
    LAYOUTS,
    NAMES,
    encode_colors,
    generate_masks,
    save_image,
    save_pairs,
    write_lines,
    write_sibling_layout,
)
from tests.helpers import SHARED, needs_shared


def assert_masks_equal(dataset, masks, names=NAMES):
    dataset = locate_images(dataset)
    assert dataset.class_names == names
    assert [Path(path).stem for path in dataset.paths] == list(masks)
    for index, mask in enumerate(masks.values()):
        np.testing.assert_array_equal(dataset.read_mask(index), mask)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_masks_also_zipped_and_after_a_split(layout, tmp_path):
    masks = generate_masks(0)
    data = layout(tmp_path / "data", masks)
    assert_masks_equal(read_labeled(data), masks)
    assert cucssod.check(data).problems == []
    (split,) = cucssod.split(data, out=tmp_path / "splits", percents=[100]).splits
    assert_masks_equal(read_labeled(split.labeled), masks)
    if data == tmp_path / "data":
        assert_masks_equal(read_labeled(Path(shutil.make_archive(tmp_path / "export", "zip", tmp_path, "data"))), masks)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_masks_are_not_read_as_unlabeled_images(layout, tmp_path):
    masks = generate_masks(0)
    layout(tmp_path, masks)
    assert [Path(path).stem for path in locate_images(read_unlabeled(tmp_path)).paths] == list(masks)


@pytest.mark.parametrize(
    ("suffix", "encode"),
    [("png", lambda m: m), ("png", lambda m: 255 * m), ("png", lambda m: m > 0), ("jpg", lambda m: 255 * m)],
)
@pytest.mark.parametrize("class_names", [[], ["crack"], ["background", "crack"]])
def test_white_is_the_object_of_a_binary_mask(suffix, encode, class_names, tmp_path):
    masks = generate_masks(1, class_count=2, has_ignored_pixels=False)
    save_pairs(tmp_path, masks, mask=f"masks/{{}}.{suffix}", encode=encode)
    if class_names:
        write_lines(tmp_path / "classes.txt", class_names)
    assert_masks_equal(read_labeled(tmp_path), masks, ["background", "crack" if class_names else "class 1"])


def test_255_beside_0_and_1_is_ignored(tmp_path):
    masks = generate_masks(1, class_count=2)
    assert_masks_equal(read_labeled(save_pairs(tmp_path, masks)), masks, ["background", "class 1"])


@pytest.mark.parametrize(("value", "class_names"), [(1, ["background", "defect"]), (1, []), (2, [])])
def test_255_is_not_guessed_where_only_a_few_masks_have_another_value(value, class_names, tmp_path):
    masks = {name: 255 * mask for name, mask in generate_masks(1, class_count=2, has_ignored_pixels=False).items()}
    masks["photo 3"][0, 0] = value
    save_pairs(tmp_path, masks)
    if class_names:
        write_lines(tmp_path / "classes.txt", class_names)
    with pytest.raises(cucssod.InputError, match=r"photo 3\.png has others.*--ignore 255"):
        read_labeled(tmp_path)
    assert_masks_equal(
        read_labeled(tmp_path, ignore=255), masks, class_names or ["background", "class 1", "class 2"][: value + 1]
    )


def test_255_stays_the_object_if_another_value_is_ignored(tmp_path):
    masks = generate_masks(1, class_count=2)
    save_pairs(tmp_path, masks, encode=lambda mask: np.where(mask == IGNORE, 128, 255 * mask).astype(np.uint8))
    assert_masks_equal(read_labeled(tmp_path, ignore=128), masks, ["background", "class 1"])


def test_split_without_a_class_list_uses_that_of_the_other_splits(tmp_path):
    write_sibling_layout(tmp_path / "train", masks := generate_masks(0))
    assert_masks_equal(read_labeled(save_pairs(tmp_path / "val", masks).parent, "val"), masks)


def test_each_split_uses_its_own_class_list(tmp_path):
    masks, names = (
        generate_masks(0, class_count=3),
        {"train": ["ground", "cat", "dog"], "val": ["ground", "dog", "cat"]},
    )
    for split, class_names in names.items():
        write_lines(save_pairs(tmp_path / split, masks) / "classes.csv", class_names)
    for split, class_names in names.items():
        assert_masks_equal(read_labeled(tmp_path, split), masks, class_names)
    with pytest.raises(cucssod.InputError, match="number the classes differently"):
        cucssod.check(tmp_path)


@pytest.mark.parametrize("relative_path", ["val", "val/masks"])
def test_class_list_in_the_parent_of_a_split_is_used(relative_path, tmp_path):
    write_lines(tmp_path / "classes.txt", NAMES)
    save_pairs(tmp_path / "val", masks := generate_masks(0))
    assert_masks_equal(read_labeled(tmp_path / relative_path, "val"), masks)


@pytest.mark.parametrize(("images", "labels"), [("{}_imgs", "{}_masks"), ("images_{}", "masks_{}")])
def test_splits_are_parsed_from_sibling_directory_names(images, labels, tmp_path):
    write_lines(tmp_path / "classes.txt", NAMES)
    masks = {"train": generate_masks(0), "val": generate_masks(1, count=2)}
    for split in masks:
        save_pairs(tmp_path, masks[split], images.format(split) + "/{}.jpg", labels.format(split) + "/{}.png")
    for split in masks:
        assert_masks_equal(read_labeled(tmp_path, split), masks[split])


def test_directory_with_only_unpaired_masks_is_reported(tmp_path):
    save_pairs(tmp_path / "one", generate_masks(0))
    save_pairs(tmp_path / "two", generate_masks(1, count=2), mask="masks/{}_m.png")
    assert [problem.kind for problem in cucssod.check(tmp_path).problems] == ["unused labels"] * 2


def test_split_files_in_the_dataset_directory_are_ignored(tmp_path):
    cucssod.split(write_sibling_layout(tmp_path, masks := generate_masks(0)), out=tmp_path / "splits", percents=[50])
    assert_masks_equal(read_labeled(tmp_path), masks)


def test_the_ignore_value_can_be_set(tmp_path):
    masks = generate_masks(2)
    expected = {name: np.where((mask == 0) | (mask == IGNORE), IGNORE, mask - 1) for name, mask in masks.items()}
    assert_masks_equal(read_labeled(write_sibling_layout(tmp_path, masks), ignore=0), expected, NAMES[1:])


def test_other_classes_than_those_named_become_background(tmp_path):
    masks = generate_masks(2)
    expected = {name: np.where(mask == IGNORE, IGNORE, mask == 2) for name, mask in masks.items()}
    assert_masks_equal(
        read_labeled(write_sibling_layout(tmp_path, masks), classes=[NAMES[2]]), expected, ["background", NAMES[2]]
    )


@pytest.mark.parametrize(
    ("corrupt_mask", "kind", "message"),
    [
        (lambda mask: mask[1:], "wrong size", "Give each mask the size of its image"),
        (lambda mask: np.where(mask == 3, 7, mask), "invalid mask", "the value 7, which is no class"),
        (encode_colors, "invalid mask", r"the colour \(51, 221, 255\), which is no class.*labelmap.txt"),
        (
            lambda mask: np.random.default_rng(0).integers(0, 255, (*mask.shape, 3), np.uint8),
            "unreadable labels",
            "no mask",
        ),
    ],
)
def test_invalid_mask_is_reported_before_training(corrupt_mask, kind, message, tmp_path):
    masks = generate_masks(3)
    masks["photo 4"] = masks["photo 4"].repeat(2, 0)
    save_image(write_sibling_layout(tmp_path / "data", masks) / "masks" / "photo 4.png", corrupt_mask(masks["photo 4"]))
    assert [problem.kind for problem in cucssod.check(tmp_path / "data").problems] == [kind]
    with pytest.raises(cucssod.InputError, match=f"photo 4.png.*{message}"):
        cucssod.train(tmp_path / "data", out=tmp_path / "run", steps=1)
    assert not (tmp_path / "run").exists()


def test_large_values_without_a_class_list_are_rejected(tmp_path):
    save_pairs(
        tmp_path,
        generate_masks(0, class_count=3, has_ignored_pixels=False),
        encode=lambda mask: np.array([0, 128, 255], np.uint8)[mask],
    )
    with pytest.raises(cucssod.InputError, match="the value 128"):
        read_labeled(tmp_path)


def test_unlabeled_list_does_not_require_its_masks(tmp_path):
    masks = generate_masks(0)
    write_sibling_layout(tmp_path, masks)
    for lines in ([f"images/{name}.jpg" for name in masks], [f"images/{name}.jpg gone/{name}.png" for name in masks]):
        unlabeled_dataset = locate_images(read_unlabeled(write_lines(tmp_path / "pool.txt", lines)))
        assert (len(unlabeled_dataset), unlabeled_dataset.masks) == (len(masks), [])


def test_the_palette_is_pascal_vocs():
    assert get_voc_palette()[[0, 1, 2, 15, 20, 255]].tolist() == [
        [0, 0, 0], [128, 0, 0], [0, 128, 0], [192, 128, 128], [0, 64, 128], [224, 224, 192],
    ]  # fmt: skip


@pytest.mark.parametrize("layout", LAYOUTS)
def test_corrupted_file_is_read_or_raises_input_error(layout, tmp_path):
    data, rng = layout(tmp_path, generate_masks(0, count=2)), random.Random(0)
    files = sorted(path for path in tmp_path.rglob("*") if path.is_file())
    for _ in range(60):
        content = (file := rng.choice(files)).read_bytes()
        offset = rng.randrange(len(content))
        file.write_bytes(
            content[:offset]
            + rng.choice([b"", b"\n", b"-1", b":", rng.randbytes(2)])
            + content[offset + rng.choice([0, 1, 10**6]) :]
        )
        with suppress(cucssod.InputError):
            dataset = locate_images(read_labeled(data))
            assert all(
                dataset.read_mask(index).shape == tuple(dataset.sizes[index][::-1]) for index in range(len(dataset))
            )
        with suppress(cucssod.InputError):
            cucssod.check(data)
        file.write_bytes(content)


@needs_shared
def test_clothes_dataset_statistics():
    result = cucssod.check(SHARED / "clothes")
    assert (result.images, result.splits["labeled-24"].images, result.splits["unlabeled-24"].images) == (1004, 24, 1874)
    assert round(result.pixels["background"] / sum(result.pixels.values()), 2) == 0.77


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("classes.csv", ["background", "cat", "dog 7"]),
        ("classes.csv", ["Name", "background", "cat", "dog 7"]),
        ("labelmap.txt", ["#label:color", "background:0,0,0::", "cat:9,8,7::", "dog 7:1,2,3::"]),
        ("classes.txt", ["dog 7 2", "background 0", "cat 1"]),
        ("classes.csv", ["id,name,color", "2,dog 7,#00FF00", "0,background,#000000", "1,cat,#ff0000"]),
        ("class_names.txt", ["__ignore__", "background", "cat", "dog 7"]),
        ("classes.csv", ["sep=;", "Pets;", ";", "Value; Class", "1; cat", ";", "0; background", "2; dog 7"]),
        ("classes.csv", ["Class\tValue\tNote", "background\t0.0\tchecked", "dog 7\t2.0\t", "cat\t1.0\tsoft"]),
        ("classes.csv", ['"#","Name","RGB",', '"0","background","0,0,0",', '"2","dog 7","(1, 2, 3)",', "1,cat,9 8 7"]),
        ("classes.csv", ["#my classes", "background", "cat", "dog 7"]),
        ("classes.csv", ["background,cat,dog 7"]),
        ("classes.csv", ["Pets", "1,cat", "0,background", "2,dog 7"]),
        ("classes.csv", ["name,r,g,b,id", "dog 7,9,9,9,2", "background,5,5,5,0", "cat,128,64,32,1"]),
        ("classes.txt", ["#" + "long " * 100, "background", "cat", "dog 7"]),
        ("class_dict.csv", ["name;color", "background;#000000", "cat;#ff0000", "dog 7;#00FF00"]),
    ],
)
def test_class_list_variants_are_parsed(name, lines, tmp_path):
    label_map = read_label_map_file(write_lines(tmp_path / name, lines))
    assert [label_map[value] for value in range(3)] == ["background", "cat", "dog 7"]


@pytest.mark.parametrize(
    ("name", "lines", "invalid_line"),
    [
        ("classes.txt", ["0 background", "1 cat", "2 dog", "bird"], "bird"),
        ("classes.txt", ["background 0", "cat", "dog 2"], "cat"),
        ("labelmap.txt", ["background:0,0,0", "cat:9,8", "dog:1,2,3"], "cat:9,8"),
        ("classes.csv", ["value,name", "0,background", "n/a,cat", "2,dog"], "n/a, cat"),
        ("classes.csv", ["0, background", "1, car, parked", "2, car, moving"], "1, car, parked"),
        ("classes.csv", ["a,b,c", "0,background,900", "1,cat,20"], "0, background, 900"),
    ],
)
def test_invalid_class_list_line_is_reported(name, lines, invalid_line, tmp_path):
    with pytest.raises(cucssod.InputError, match=f"{name}: the (line|row) '{invalid_line}'"):
        read_label_map_file(write_lines(tmp_path / name, lines))


@pytest.mark.parametrize("name", ["classes.txt", "classes.csv"])
@pytest.mark.parametrize(
    "names", [["20 km/h", "30 km/h", "50"], ["grade 0", "grade 1", "grade 2"], ["0 deg", "90 deg"]]
)
def test_numbers_in_class_names_are_not_parsed_as_ids(name, names, tmp_path):
    assert read_label_map_file(write_lines(tmp_path / name, ["background", *names])) == dict(
        enumerate(["background", *names])
    )


@pytest.mark.parametrize("row", ["20 km,(255,128,0)", "255,128,0,20 km", '20 km,"255, 128, 0"', "20 km,#FF8000"])
def test_table_colors_are_parsed_in_any_notation(row, tmp_path):
    assert (
        read_label_map_file(write_lines(tmp_path / "classes.csv", ["a,b", row]))[encode_color_key(255, 128, 0)]
        == "20 km"
    )


def test_a_table_may_name_classes_by_numbers(tmp_path):
    assert read_label_map_file(write_lines(tmp_path / "classes.csv", ["Value, Class", "0, gum", "1, 11"])) == {
        0: "gum",
        1: "11",
    }


def test_palettes_that_contradict_the_label_map_or_each_other_are_refused(tmp_path):
    masks = generate_masks(0, count=2, class_count=2, has_ignored_pixels=False)
    save_pairs(tmp_path, masks, colors=[(0, 0, 0), (0, 255, 0)])
    save_image(tmp_path / "masks" / "photo 1.png", 1 - masks["photo 1"], [(0, 255, 0), (0, 0, 0)])
    with pytest.raises(cucssod.InputError, match="save all masks with one palette"):
        read_labeled(tmp_path)
    write_lines(tmp_path / "labelmap.txt", ["ground:0,0,0", "leaf:0,255,0"])
    assert_masks_equal(read_labeled(tmp_path), masks, ["ground", "leaf"])
    write_lines(tmp_path / "labelmap.txt", ["ground:0,0,0", "leaf:255,0,0"])
    with pytest.raises(cucssod.InputError, match=r"colour \(0, 255, 0\), which is no class"):
        read_labeled(tmp_path)


def test_alpha_masks_are_read_and_dark_jpeg_masks_are_rejected(tmp_path):
    masks = generate_masks(0, class_count=2, has_ignored_pixels=False)
    save_pairs(tmp_path / "clear", masks, encode=lambda mask: np.stack([0 * mask] * 3 + [255 * mask], -1))
    assert_masks_equal(read_labeled(tmp_path / "clear"), masks, ["background", "class 1"])
    with pytest.raises(cucssod.InputError, match="is a JPEG"):
        read_labeled(save_pairs(tmp_path / "dark", masks, mask="masks/{}.jpg", encode=lambda mask: 3 * mask))


def test_classes_selects_default_names_and_ignore_does_not_affect_listings(tmp_path):
    data = save_pairs(tmp_path / "data", generate_masks(0))
    assert read_labeled(data, classes=["class 2"]).class_names == ["background", "class 2"]
    (fold,) = cucssod.split(data, out=tmp_path, percents=[100], ignore=0).splits
    assert read_labeled(fold.labeled, ignore=1).class_names == ["class 1", "class 2", "class 3"]


def test_images_with_mask_like_names_stay_unlabeled_images(tmp_path):
    names = ["wine.jpg", "wine_label.jpg", "wine_mask.png", "mask/wine.jpg", "drawn/1.jpg"]
    for name in names:
        save_image(tmp_path / name, np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))
    assert read_unlabeled(tmp_path).file_names == read_with_any_labels(tmp_path, (), ()).file_names == sorted(names)
