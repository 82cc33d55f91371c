import json
import logging

import numpy as np
import pytest
from PIL import Image

import cucssod
from cucssod.data.locate import locate_images
from cucssod.data.read import read_labeled
from cucssod.errors import InputError
from tests.data import exports
from tests.data.exports import (
    NAMES,
    format_yolo,
    generate_image_specs,
    get_content,
    get_expected_content,
    write_text_file,
)

IMAGES = generate_image_specs(0)
BOX = "0.5 0.5 0.2 0.2"


def write_dataset(root, label_texts, files=None):
    """Write one 200 x 100 image per label text. A text of None gives an image without a label file."""
    (root / "images").mkdir(parents=True)
    for index, text in enumerate(label_texts):
        Image.new("RGB", (200, 100), (index, 0, 0)).save(root / "images" / f"{index}.png")
        if text is not None:
            write_text_file(root / "labels" / f"{index}.txt", text)
    for name, text in (files or {"classes.txt": "cat\ndog"}).items():
        write_text_file(root / name, text)
    return root


def read_box_classes(path, **options):
    dataset = read_labeled(path, **options)
    return [dataset.class_names[label] for label in dataset.boxes.label]


@pytest.mark.parametrize("shape", ["box", "polygon", "rotated", "pose"])
@pytest.mark.parametrize("has_confidence", [False, True])
@pytest.mark.parametrize("has_track_id", [False, True])
def test_confidence_and_track_id_columns_change_no_box(shape, has_confidence, has_track_id, tmp_path):
    exports.write_yolo_ultralytics(tmp_path, IMAGES, shape, "kpt_shape: [2, 2]\n" * (shape == "pose"))
    for path in tmp_path.rglob("*.txt"):
        rows = enumerate(path.read_text().splitlines(), 1)
        write_text_file(
            path, "".join(f"{row}{' 0.83' * has_confidence}{f' {index}' * has_track_id}\n" for index, row in rows)
        )
    dataset = locate_images(read_labeled(tmp_path))
    assert get_content(dataset) == get_expected_content(IMAGES, "train")
    assert dataset.pseudo_labeled == has_confidence
    (split,) = cucssod.split(tmp_path, out=tmp_path / "splits", percents=[100]).splits
    assert read_labeled(split.labeled).pseudo_labeled == has_confidence


@pytest.mark.parametrize(
    ("rows", "expected_xywh", "pseudo_labeled"),
    [
        ([f"0 {BOX} 0.91 1"], [80, 40, 40, 20], True),
        ([f"0 {BOX} 7 0.91"], [80, 40, 40, 20], True),
        ([f"0 {BOX} 0", f"0 {BOX} 1"], [80, 40, 40, 20], False),
        ([f"0 {BOX} 0.91", f"0 {BOX}"], [80, 40, 40, 20], False),
        ([f"0 {BOX} 0.45 0.5 2 0.0 0.0 0"], [80, 40, 40, 20], False),
        (["0 0.5 0.5 0.2 0.2 0.9 1", "0 0.1 0.1 0.2 0.1 0.2 0.3"], [40, 20, 140, 80], False),
        (["0 0.2 0.2 0.2 0.5 0.9 0.5 0.9 0"], [40, 0, 140, 50], False),
        (["0 0.2 1 0.5 0.2 0.9 1"], [40, 20, 140, 80], False),
        (["0 0.5 0.5 0.2 0.2 0.9 1.000000"], [40, 20, 140, 80], False),
    ],
)
def test_column_layout_is_inferred_from_all_rows(rows, expected_xywh, pseudo_labeled, tmp_path):
    dataset = read_labeled(write_dataset(tmp_path, rows))
    np.testing.assert_allclose(dataset.boxes.xywh[0], expected_xywh)
    assert dataset.pseudo_labeled == pseudo_labeled


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([f"0 {BOX} 1.57"], "neither a confidence"),
        ([f"0 {BOX} 0.91 1", f"0 {BOX} 0.91 5", f"0 {BOX}"], "polygon vertex or a confidence and a track id"),
        (["0 0.1 0.1 0.2 0.1 0.2 0.3 0.1", "0 0.1 0.1 0.2 0.1 0.2 0.3"], "odd number of coordinates"),
        ([f"0 {BOX} 0.45 0.45 0.55 0.45 0.5 0.58"], "kpt_shape"),
        ([f"0 {BOX}{' 0.45 0.55 0.97' * 17}"], "kpt_shape"),
    ],
)
def test_ambiguous_rows_are_rejected(rows, message, tmp_path):
    with pytest.raises(InputError, match=rf"0\.txt, line 1: .*{message}"):
        read_labeled(write_dataset(tmp_path, rows))


@pytest.mark.parametrize("vertex_count", [5, 8, 40])
def test_polygons_with_a_fixed_vertex_count_are_not_poses(vertex_count, tmp_path):
    generator, angles = np.random.default_rng(0), np.linspace(0, 2 * np.pi, vertex_count, endpoint=False)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    polygons = [generator.uniform(0.2, 0.8, 2) + generator.uniform(0.02, 0.2) * circle for _ in range(50)]
    text = "\n".join("0 " + " ".join(map(str, polygon.ravel())) for polygon in polygons)
    expected_xyxy = np.array([[*polygon.min(0), *polygon.max(0)] for polygon in polygons]) * [200, 100, 200, 100]
    np.testing.assert_allclose(read_labeled(write_dataset(tmp_path, [text])).boxes.xyxy, expected_xyxy)


@pytest.mark.parametrize(
    ("class_list", "class_ids", "expected_names"),
    [
        ("# pets\ncat\ndog", [0, 1], ["cat", "dog"]),
        ("1. cat\n2. dog", [0, 1], ["cat", "dog"]),
        ("1. cat\n2. dog", [1, 2], ["cat", "dog"]),
        ("0 person\n2 car\n7 truck", [2, 7], ["car", "truck"]),
        ("10 rupees\n50 paise", [0, 1], ["10 rupees", "50 paise"]),
        ("name\naddress", [0, 1], ["name", "address"]),
        ("cat\n\ndog\nbird", [0, 3], ["cat", "bird"]),
        ("cat\n\ndog\nbird", [0, 1], ["cat", "dog"]),
    ],
)
def test_labels_select_the_interpretation_of_a_class_list(class_list, class_ids, expected_names, tmp_path):
    write_dataset(tmp_path, [f"{class_id} {BOX}" for class_id in class_ids], {"classes.txt": class_list})
    assert read_box_classes(tmp_path) == expected_names


@pytest.mark.parametrize(
    ("class_list", "message"),
    [
        ("1. cat\n2. dog", "numbered from 1"),
        ("name\ncat\ndog", "header or class 0"),
        ("1: cat\n1: dog", "both have id"),
    ],
)
def test_class_list_that_the_labels_leave_ambiguous_is_rejected(class_list, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_labeled(write_dataset(tmp_path, [f"1 {BOX}"], {"classes.txt": class_list}))


def test_label_studio_class_ids_come_from_its_notes(tmp_path):
    categories = [{"id": 1, "name": "dog"}, {"id": 0, "name": "cat"}]
    notes = json.dumps({"categories": categories, "info": {"contributor": "Label Studio"}})
    write_dataset(tmp_path, [f"0 {BOX}", f"1 {BOX}"], {"classes.txt": "dog\ncat\n", "notes.json": notes})
    assert read_box_classes(tmp_path) == ["cat", "dog"]


@pytest.mark.parametrize("name", ["", "data.yaml"])
def test_yaml_without_names(name, tmp_path):
    write_dataset(tmp_path, [f"0 {BOX}", f"1 {BOX}"], {"data.yaml": "train: images\nnc: 2\n"})
    assert read_box_classes(tmp_path / name) == ["class_0", "class_1"]
    assert read_box_classes(tmp_path / name, classes=["class_1"]) == ["class_1"]
    assert read_box_classes(tmp_path / name, classes=["cat", "dog"]) == ["cat", "dog"]
    with pytest.raises(InputError, match=r"nc=2 .* gives 1 names"):
        read_labeled(tmp_path / name, classes=["dog"])
    write_text_file(tmp_path / "classes.txt", "crate\ndrum")
    assert read_box_classes(tmp_path / name) == ["crate", "drum"]


def test_images_without_a_label_file_are_counted(tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        dataset = read_labeled(write_dataset(tmp_path, [f"0 {BOX}", "", None, None]))
    assert dataset.image_counts.tolist() == [1, 0, 0, 0]
    assert "2 of 4 images have no label file" in caplog.text


def test_pseudo_labels_in_a_subdirectory_do_not_replace_manual_labels(tmp_path):
    write_dataset(tmp_path, [f"0 {BOX}"])
    settings = "train: images\nlabeled_by_a_model: true\nnames: [cat, dog]\n"
    output = write_dataset(tmp_path / "output", [f"1 {BOX}"], {"data.yaml": settings})
    assert (read_box_classes(tmp_path), read_labeled(tmp_path).pseudo_labeled) == (["cat"], False)
    assert all(read_labeled(output / name).pseudo_labeled for name in ("", "data.yaml", "images", "labels"))


def write_ndjson(path, task, key, shape, /, **header):
    records = [{"type": "dataset", "task": task, "class_names": dict(enumerate(NAMES)), **header}]
    for image in IMAGES:
        rows = [json.loads(f"[{row.replace(' ', ',')}]") for row in format_yolo(image, shape).splitlines()]
        record = {"type": "image", "file": image.name, "width": 1, "height": 1, "split": image.split}
        records.append(record | ({"annotations": {key: rows}} if rows else {}))
    write_text_file(path, "".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.mark.parametrize(
    ("task", "key", "shape"),
    [
        ("detect", "boxes", "box"),
        ("segment", "segments", "polygon"),
        ("obb", "obb", "rotated"),
        ("pose", "pose", "pose"),
    ],
)
def test_ndjson_gives_the_boxes_of_each_task(task, key, shape, tmp_path):
    path = write_ndjson(tmp_path / "export" / "set.ndjson", task, key, shape, path="../data")
    for image in IMAGES:
        image.save(tmp_path / "data" / "images" / image.split / image.name)
    assert get_content(locate_images(read_labeled(path))) == get_expected_content(IMAGES, "train")
    assert get_content(locate_images(read_labeled(path.parent, "val"))) == get_expected_content(IMAGES, "val")
    assert cucssod.check(path).problems == []


def test_ndjson_without_local_images_needs_their_directory(tmp_path):
    path = write_ndjson(tmp_path / "export" / "set.ndjson", "detect", "boxes", "box")
    for image in IMAGES:
        image.save(tmp_path / "downloads" / image.name)
    with pytest.raises(InputError, match=r"line 2: .*not downloaded.*--images"):
        read_labeled(path)
    assert get_content(locate_images(read_labeled(path, images=[tmp_path / "downloads"]))) == get_expected_content(
        IMAGES, "train"
    )


def test_ndjson_errors_name_the_task_or_the_line(tmp_path):
    with pytest.raises(InputError, match="task='classify'"):
        read_labeled(write_ndjson(tmp_path / "set.ndjson", "classify", "boxes", "box"))
    write_text_file(tmp_path / "set.ndjson", '{"type": "dataset"}\n\n{"type": "image"}\n')
    with pytest.raises(InputError, match=r"line 3 .*`file`"):
        read_labeled(tmp_path / "set.ndjson")
