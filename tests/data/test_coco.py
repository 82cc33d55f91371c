import json

import pytest

from cucssod.data.dataset import Category, merge_class_lists
from cucssod.data.read import read_labeled, read_unlabeled
from cucssod.data.validation import check_pixel_units
from cucssod.errors import InputError
from tests.helpers import create_random_coco, write_json


def list_named_boxes(dataset):
    boxes = dataset.boxes
    rows = zip(boxes.image, boxes.label, boxes.xywh.tolist(), boxes.crowd, strict=True)
    return [(dataset.file_names[image], dataset.class_names[label], xywh, crowd) for image, label, xywh, crowd in rows]


def list_expected_boxes(coco):
    return [(f"{b['image_id']}.jpg", f"class {b['category_id']}", b["bbox"], b["iscrowd"]) for b in coco["annotations"]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("number_parsers", [{}, {"parse_int": str, "parse_float": str}, {"parse_int": float}])
def test_encoding_and_number_types_do_not_change_the_boxes(encoding, number_parsers, tmp_path):
    coco, path = create_random_coco(0, category_ids=(0, 1, 90)), tmp_path / "data.json"
    resaved = json.loads(json.dumps(coco), **number_parsers)
    path.write_text(json.dumps(resaved, indent=1), encoding=encoding, newline="\r\n")
    assert list_named_boxes(read_labeled(path)) == list_expected_boxes(coco)


def test_categories_with_the_same_name_are_merged(tmp_path):
    coco = create_random_coco(0)
    coco["categories"].insert(0, {"id": 0, "name": "class 7"})
    dataset = read_labeled(write_json(tmp_path / "data.json", coco))
    assert sorted(dataset.classes) == [(3, "class 3"), (7, "class 7"), (90, "class 90")]
    assert list_named_boxes(dataset) == list_expected_boxes(coco)


@pytest.mark.parametrize(
    ("corrupt_file", "cause"),
    [
        (lambda c: c["annotations"][4].update(bbox=[1, 2, -5, 4]), "annotation 5 .* negative"),
        (lambda c: c["annotations"][4].update(bbox=[1, 2, 3]), r"annotation 5 .* bbox \[1.0, 2.0, 3.0\]"),
        (lambda c: c["annotations"][4].update(bbox=[1, 2, 3, "nan"]), "annotation 5 .* nan"),
        (lambda c: c["annotations"][4].update(image_id=-8), "annotation 5 .* image_id -8"),
        (lambda c: c["annotations"][4].update(category_id=2), "annotation 5 .* category_id 2"),
        (lambda c: c["images"].append(c["images"][0]), "image id .* 2 times"),
        (lambda c: c["categories"].append({"id": 3, "name": "duplicate"}), "category id 3"),
        (lambda c: c.pop("images"), "images"),
        (lambda c: c.pop("annotations"), "no boxes"),
        (lambda c: c.update(cucssod={"format": 2}), "version 2.*Upgrade"),
    ],
)
def test_invalid_file_is_rejected_with_its_name_and_the_cause(corrupt_file, cause, tmp_path):
    corrupt_file(coco := create_random_coco(0))
    with pytest.raises(InputError, match=rf"data\.json.*{cause}"):
        read_labeled(write_json(tmp_path / "data.json", coco))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{\n"images": [\n,]}', "line 3"),
        (b"", "not valid JSON"),
        (b'{"a": "\xe9"}', "UTF-8"),
    ],
)
def test_invalid_json_is_rejected(content, cause, tmp_path):
    (path := tmp_path / "data.json").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_labeled(path)


def test_annotations_of_unlabelled_data_are_not_read(tmp_path):
    coco = create_random_coco(0)
    coco["annotations"][0] = {"bbox": "anything"}
    assert len(read_unlabeled(write_json(tmp_path / "data.json", coco)).boxes) == 0


def test_merged_classes_keep_their_ids_unless_they_conflict():
    first, second = (
        [Category(1, "cat"), Category(2, "dog")],
        [Category(0, "dog"), Category(1, "owl"), Category(3, "ant")],
    )
    assert merge_class_lists(first, second) == [(1, "cat"), (2, "dog"), (4, "owl"), (3, "ant")]


@pytest.mark.parametrize("bbox", [[0.1, 0.2, 0.3, 0.4], [0.8, 0.7, 0.9, 1.0]], ids=["width and height", "corners"])
def test_normalized_coordinates_are_rejected(bbox, tmp_path):
    coco = create_random_coco(0)
    coco["annotations"] = [box | {"bbox": bbox} for box in coco["annotations"]]
    with pytest.raises(InputError, match="fractions"):
        check_pixel_units(read_labeled(write_json(tmp_path / "data.json", coco)))
