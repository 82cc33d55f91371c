"""COCO JSON as CVAT, Label Studio, LVIS, FiftyOne and Ultralytics write it."""

import json
import math

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

import cucssod
from cucssod.data.formats.coco import read_coco
from cucssod.data.images import read_image
from cucssod.data.locate import locate_images
from cucssod.data.read import read_labeled
from cucssod.errors import InputError
from tests.data import exports
from tests.helpers import read_json, write_json

RUN_LENGTHS = {"size": [40, 60], "counts": [85, 10, 30, 10, 2265]}  # the box [2, 5, 2, 10]
CVAT_MASK = {"iscrowd": 1, "segmentation": RUN_LENGTHS, "attributes": {"occluded": False}}
LABEL_STUDIO_INFO = {"info": {"contributor": "Label Studio"}}


def write_coco(directory, annotations, images=({"file_name": "a.png"},), class_names=("cat",), **keys):
    """Write labels.json. Ids count from 0, and the fields that a record omits get defaults."""
    directory.mkdir(exist_ok=True)
    box = {"image_id": 0, "category_id": 0, "bbox": [2, 5, 2, 10]}
    content = {
        "images": [{"id": index, "width": 60, "height": 40} | image for index, image in enumerate(images)],
        "categories": [{"id": index, "name": name} for index, name in enumerate(class_names)],
        "annotations": [{"id": index} | box | annotation for index, annotation in enumerate(annotations)],
    }
    return write_json(directory / "labels.json", content | keys)


def split_all(path, **options):
    return cucssod.split(path, out=path.parent / "splits", percents=[100], **options).splits[0].labeled


@pytest.mark.parametrize("classes", [(), ["cat"]], ids=["copied", "converted"])
def test_cvat_masks_are_instances_and_other_crowds_stay_crowds(classes, tmp_path):
    annotations = [
        CVAT_MASK,
        {"iscrowd": 1, "segmentation": RUN_LENGTHS},
        CVAT_MASK | {"attributes": {"occluded": False, "iscrowd": True}},
        CVAT_MASK | {"segmentation": []},
    ]
    path = write_coco(tmp_path, annotations)
    assert read_coco(path).boxes.crowd.tolist() == [False, True, True, True]
    assert [box["iscrowd"] for box in read_json(split_all(path, classes=classes))["annotations"]] == [0, 1, 1, 1]


@pytest.mark.parametrize("degrees", [90.0, "90"])
def test_rotation_is_not_applied_to_the_mask_of_a_rotated_ellipse(degrees, tmp_path):
    attributes = {"attributes": {"occluded": False, "rotation": degrees}}
    path = write_coco(tmp_path, [CVAT_MASK | attributes, {"segmentation": []} | attributes])
    for source in (path, split_all(path)):
        np.testing.assert_allclose(read_coco(source).boxes.xywh, [[2, 5, 2, 10], [-2, 9, 10, 2]], atol=1e-9)


@pytest.mark.parametrize("seed", range(5))
def test_missing_bbox_equals_the_bounds_of_the_mask(seed, tmp_path):
    mask = np.zeros((40, 60), np.uint8)
    mask[seed * 3 :, 7:50] = np.random.default_rng(seed).random((40 - seed * 3, 43)) < 0.6 / 3**seed
    pixels = np.concatenate([[0], mask.ravel("F"), [2]])
    counts = np.diff(np.flatnonzero(np.diff(pixels)), prepend=0).tolist()
    compressed = coco_mask.encode(np.asfortranarray(mask))["counts"].decode()
    annotations = [{"bbox": None, "segmentation": {"size": [40, 60], "counts": one}} for one in (counts, compressed)]
    assert read_coco(write_coco(tmp_path, annotations)).boxes.xyxy.tolist() == [[*Image.fromarray(mask).getbbox()]] * 2


@pytest.mark.parametrize("orientation", [1, 3, 5, 6, 7, 8])
def test_label_studio_boxes_cover_their_objects_on_rotated_images(orientation, tmp_path):
    pixels, exif = np.zeros((40, 60, 3), np.uint8), Image.Exif()
    pixels[4:12, 10:30], exif[0x0112] = 255, orientation
    (tmp_path / "photos").mkdir()
    Image.fromarray(pixels).save(image_path := tmp_path / "photos" / "a.png", exif=exif)
    upright_size = (40, 60) if orientation > 4 else (60, 40)
    x0, y0, x1, y1 = expected = Image.fromarray(read_image(str(image_path), upright_size)).getbbox()
    rectangle = {"bbox": [x0, y0, x1 - x0, y1 - y0], "segmentation": []}
    x0, y0, x1, y1 = (np.array(expected) / np.tile(upright_size, 2) * [60, 40, 60, 40]).tolist()
    polygon = {"bbox": [x0, y0, x1 - x0, y1 - y0], "segmentation": [[x0, y0, x1, y0, x1, y1]]}
    path = write_coco(tmp_path / "export", [rectangle, polygon], **LABEL_STUDIO_INFO)
    datasets = [read_coco(path, image_directories=[image_path.parent])]
    datasets.append(read_coco(split_all(path, images=[image_path.parent])))
    for dataset in datasets:
        assert dataset.sizes.tolist() == [list(upright_size)]
        np.testing.assert_allclose(dataset.boxes.xyxy, [expected, expected])


def test_label_studio_keypoints_and_superseded_annotations_are_reported(tmp_path):
    annotations = [{"area": 20}, {"keypoints": [3, 4, 2]}, {"image_id": 1, "area": 20}]
    path = write_coco(tmp_path, annotations, [{"file_name": "a.png"}] * 2, **LABEL_STUDIO_INFO)
    dataset = read_coco(path)
    assert (len(dataset), dataset.boxes.id.tolist()) == (1, [0])
    assert [problem.kind for problem in dataset.problems] == ["unused labels"] * 2
    assert [box["id"] for box in read_json(split_all(path))["annotations"]] == [0]


def test_lvis_images_are_found_by_coco_url(tmp_path):
    names = ["train2017/1.png", "val2017/1.png"]
    for name in names:
        exports.ImageSpec("", name, (60, 40), []).save(tmp_path / name)
    path = write_coco(tmp_path / "annotations", [{}], [{"coco_url": f"http://coco.invalid/{name}"} for name in names])
    assert locate_images(read_labeled(path)).paths == [str(tmp_path / name) for name in names]
    assert [image["file_name"] for image in read_json(split_all(path))["images"]] == names


@pytest.mark.parametrize(
    "fields",
    [
        *({"bbox": [1, 2, value, 4]} for value in (math.nan, math.inf, -math.inf, None, "wide")),
        {"category_id": math.nan},
        {"image_id": None},
        {"bbox": [], "segmentation": [[1, 2, math.nan, 4, 5, 6]]},
        {"bbox": [], "segmentation": {"size": [40, 60], "counts": "o"}},
    ],
)
def test_invalid_value_is_reported_with_its_annotation_id(fields, tmp_path):
    dataset = read_coco(write_coco(tmp_path, [{}, {"id": 4711} | fields]))
    (problem,) = dataset.problems
    assert (len(dataset.boxes), problem.kind, problem.id) == (1, "invalid box", 4711)
    assert "annotation 4711" in problem.message


def test_nan_in_an_optional_field_is_a_missing_value(tmp_path):
    class_name = 'NaN, "Infinity" \\'
    path = write_coco(tmp_path, [{"iscrowd": math.nan, "area": math.inf, "note": math.nan}], class_names=[class_name])
    for dataset in map(read_labeled, (path, split_all(path))):
        assert (dataset.class_names, dataset.boxes.crowd[0], dataset.boxes.area[0]) == ([class_name], False, 20)


@pytest.mark.parametrize(
    ("annotations", "keys", "expected"),
    [
        ([{"score": 0.4}, {"score": 1}], {}, True),
        ([{"score": 0.4}, {}], {}, False),
        ([{"score": 1}, {"score": 0}], {}, False),
        ([{"score": 1}], {"cucssod": {"format": 1, "model": {}}}, True),
        ([{"score": 0.4}, {}], {"cucssod": {"format": 1, "model": {}}}, False),
        ([CVAT_MASK | {"score": 0.4}, CVAT_MASK | {"score": 0}], {}, False),
    ],
)
@pytest.mark.parametrize("classes", [(), ["cat"]], ids=["copied", "converted"])
def test_pseudo_labeled_is_detected_and_survives_split(annotations, keys, expected, classes, tmp_path):
    images = [{"file_name": f"{index}.png"} for index in range(len(annotations))]
    path = write_coco(tmp_path, [box | {"image_id": index} for index, box in enumerate(annotations)], images, **keys)
    splits = cucssod.split(path, out=tmp_path / "splits", percents=[60], folds=range(4), classes=classes).splits
    assert {read_coco(source).pseudo_labeled for source in [path, *(split.labeled for split in splits)]} == {expected}


def write_results(directory, category_ids, file_names=("1.png", "0.png")):
    """Write one exact detection for each box of `write_results_truth`, with image_id equal to the stem."""
    results = [
        {"image_id": int(name[0]), "file_name": name, "category_id": category_id, "bbox": [2, 5, 2, 10], "score": 0.9}
        for name, category_id in zip(file_names, category_ids, strict=True)
    ]
    return write_json(directory / "results.json", results)


def write_results_truth(directory, file_names=("val/1.png", "val/0.png")):
    images = [{"file_name": name} for name in file_names]
    return write_coco(directory, [{}, {"image_id": 1, "category_id": 1}], images, ["cat", "dog"])


@pytest.mark.parametrize("category_ids", [(0, 1), (1, 2)], ids=["ground truth ids", "Ultralytics ids"])
def test_results_are_matched_by_file_name(category_ids, tmp_path):
    assert cucssod.evaluate(write_results(tmp_path, category_ids), write_results_truth(tmp_path)).map == pytest.approx(
        1
    )


@pytest.mark.parametrize(
    ("category_ids", "truth_names", "cause"),
    [
        ((0, 1), ("1.png", "7.png"), "file_name '0.png'"),
        ((0, 1), ("a/1.png", "b/1.png"), "file_name '1.png'"),
        ((1, 1), ("1.png", "0.png"), "count from 0"),
    ],
)
def test_ambiguous_results_are_rejected(category_ids, truth_names, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        cucssod.evaluate(write_results(tmp_path, category_ids), write_results_truth(tmp_path, truth_names))


def test_ultralytics_results_are_scored_against_yolo_labels(tmp_path):
    exports.write_yolo_labelimg(tmp_path / "truth", images := exports.generate_image_specs(0, count=20))
    results = [
        {"image_id": image.stem, "file_name": image.name, "category_id": label + 1, "score": 0.9}
        | {"bbox": [x0, y0, x1 - x0, y1 - y0]}
        for image in images
        for label, x0, y0, x1, y1 in image.boxes
    ]
    (path := tmp_path / "predictions.json").write_text(json.dumps(results))
    assert cucssod.evaluate(path, tmp_path / "truth").map == pytest.approx(1)
