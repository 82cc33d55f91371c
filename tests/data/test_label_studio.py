"""Label Studio's JSON and JSON-MIN exports. All images are 200 x 100."""

import base64
import io
import itertools

import numpy as np
import pytest
from PIL import Image

import cucssod
from cucssod.data.formats.label_studio import read_label_studio
from cucssod.data.read import read_labeled
from cucssod.errors import InputError
from tests.data import exports
from tests.helpers import write_json

RECTANGLE = {"x": 10, "y": 20, "width": 30, "height": 40, "rotation": 0}
RECTANGLE_XYXY = [20, 20, 80, 60]


def build_result(result_type, value, labels=("cat",), **fields):
    value = value | ({result_type: list(labels)} if labels else {})
    size = {"original_width": 200, "original_height": 100}
    return (
        {"id": "r", "type": result_type, "from_name": result_type, "to_name": "image", "value": value} | size | fields
    )


def build_task(results, data=None, **fields):
    return {"data": data or {"image": "a.png"}, "annotations": [{"result": results}]} | fields


def convert_to_minimal(task, task_id=1):
    record = task["data"] | {"id": task_id, "annotator": 1, "annotation_id": 1}
    for result in task["annotations"][0]["result"]:
        size = {key: result[key] for key in ("original_width", "original_height")}
        record.setdefault(result["from_name"], []).append(result["value"] | size)
    return record


def read_tasks(directory, *tasks):
    return read_label_studio(write_json(directory / "tasks.json", list(tasks)))


def list_boxes(dataset):
    rows = zip(dataset.boxes.image, dataset.boxes.label, dataset.boxes.xyxy.round(6).tolist(), strict=True)
    return [(dataset.file_names[image], dataset.class_names[label], xyxy) for image, label, xyxy in rows]


def encode_brush(rgba):
    """Encode runs of equal samples as repeats, except that runs of up to 3 samples are listed."""
    bits = f"{rgba.size:032b}{7:05b}" + f"{15:04b}" * 4
    for sample, run in itertools.groupby(rgba.ravel().tolist()):
        length = len(list(run))
        bits += f"{length > 3:b}00{length - 1:016b}" + f"{sample:08b}" * (1 if length > 3 else length)
    bits += "0" * (-len(bits) % 8)
    return list(int(bits, 2).to_bytes(len(bits) // 8))


@pytest.mark.parametrize("convert", [dict, convert_to_minimal])
@pytest.mark.parametrize("degrees", [0, 30, 135, 290])
def test_rotated_shapes_equal_the_bounds_of_their_outlines(degrees, convert, tmp_path):
    ellipse = {"x": 50, "y": 40, "radiusX": 20, "radiusY": 10}
    results = [
        build_result("rectanglelabels", RECTANGLE | {"rotation": degrees}, image_rotation=90),
        build_result("ellipselabels", ellipse | {"rotation": degrees}, id="e", image_rotation=270),
    ]
    angles, rotation = np.linspace(0, 2 * np.pi, 10_000), np.exp(1j * np.radians(degrees))
    outlines = [
        20 + 20j + np.array([0, 60, 40j, 60 + 40j]) * rotation,
        100 + 40j + (40 * np.cos(angles) + 10j * np.sin(angles)) * rotation,
    ]
    expected = [[z.real.min(), z.imag.min(), z.real.max(), z.imag.max()] for z in outlines]
    np.testing.assert_allclose(read_tasks(tmp_path, convert(build_task(results))).boxes.xyxy, expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_brush_and_bitmask_equal_the_bounds_of_alpha(seed, tmp_path):
    rgba = np.zeros((100, 200, 4), np.uint8)
    rgba[5, 5, :3] = 255  # color without alpha
    rgba[20:90, 40 * seed :][np.random.default_rng(seed).random((70, 200 - 40 * seed)) < 0.9 / 12**seed] = 200
    Image.fromarray(rgba).save(png := io.BytesIO(), "PNG")
    results = [
        build_result("brushlabels", {"format": "rle", "rle": encode_brush(rgba)}),
        build_result(
            "bitmasklabels", {"imageDataURL": "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()}
        ),
    ]
    rows, columns = rgba[..., 3].nonzero()
    expected = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert read_tasks(tmp_path, build_task(results)).boxes.xyxy.tolist() == [expected] * 2


@pytest.mark.parametrize(
    "results",
    [
        [build_result("rectangle", RECTANGLE, ()), build_result("labels", RECTANGLE)],
        [build_result("labels", {}), build_result("rectangle", RECTANGLE, ())],
        [build_result("rectangle", RECTANGLE, ()), build_result("choices", RECTANGLE)],
        [build_result("rectangle", RECTANGLE, ()), build_result("taxonomy", RECTANGLE, [["animal", "cat"]])],
        [build_result("choices", RECTANGLE, ["blurred"]), build_result("rectanglelabels", RECTANGLE)],
        [build_result("rectangle", RECTANGLE, (), from_name="cat"), build_result("choices", {}, ["day"], id="other")],
        [build_result("polygonlabels", {"points": [[10, 20], [40, 20], [20, 60]]})],
        [build_result("vectorlabels", {"closed": True, "vertices": [{"x": 10, "y": 60}, {"x": 40, "y": 20}]})],
    ],
)
def test_results_of_one_region_give_one_box(results, tmp_path):
    dataset = read_tasks(tmp_path, build_task([*results, {"type": "relation", "labels": ["near"]}]))
    assert (list_boxes(dataset), dataset.problems) == ([("a.png", "cat", RECTANGLE_XYXY)], [])


def test_json_min_joins_separate_labels_and_keeps_the_latest_annotation(tmp_path):
    latest = build_task([build_result("rectangle", RECTANGLE, ()), build_result("labels", RECTANGLE)])
    earlier = build_task([build_result("rectanglelabels", RECTANGLE, ["dog"])])
    background = convert_to_minimal(build_task([], {"image": "b.png"}), 2)
    unannotated = {"image": "c.png", "id": 3, "annotator": "", "annotation_id": None}
    dataset = read_tasks(tmp_path, convert_to_minimal(latest), convert_to_minimal(earlier), background, unannotated)
    assert (dataset.file_names, list_boxes(dataset)) == (["a.png", "b.png"], [("a.png", "cat", RECTANGLE_XYXY)])
    assert ([problem.kind for problem in dataset.problems], dataset.pseudo_labeled) == (["unused labels"], False)


@pytest.mark.parametrize(
    ("data", "fields", "expected_names"),
    [
        ({"image": ["a.png", "b.png"]}, {"item_index": 1}, ["a.png", "b.png"]),
        ({"image": "a.png", "right": "b.png"}, {"to_name": "right"}, ["b.png"]),
        ({"image1": "a.png", "image2": "b.png"}, {"to_name": "img-2"}, ["b.png"]),
        ({"caption": "A cat", "name": "b.jpg", "photo": "/data/local-files/?d=b.png"}, {"to_name": "view"}, ["b.png"]),
    ],
)
def test_region_belongs_to_the_image_that_it_names(data, fields, expected_names, tmp_path):
    dataset = read_tasks(tmp_path, build_task([build_result("rectanglelabels", RECTANGLE, **fields)], data))
    assert (dataset.file_names, list_boxes(dataset)) == (expected_names, [("b.png", "cat", RECTANGLE_XYXY)])


@pytest.mark.parametrize(
    "url",
    [
        "/data/upload/3/0a1b2c3d-a_b.png",
        "http://studio.invalid/data/local-files/?d=my%20photos/a_b.png",
        "/storage-data/uploaded/?filepath=upload/3/0a1b2c3d-a_b.png",
        "https://bucket.invalid/2026/a_b.png?signature=x/y",
        "s3://bucket/a_b.png",
    ],
)
def test_image_is_found_by_its_url_and_gives_a_missing_size(url, tmp_path):
    exports.ImageSpec("", "", (200, 100), []).save(tmp_path / "images" / "a_b.png")
    result = build_result("rectanglelabels", RECTANGLE, original_width=None, original_height=None)
    assert read_tasks(tmp_path, build_task([result], {"image": url})).boxes.xyxy.tolist() == [RECTANGLE_XYXY]


LABELED = build_result("rectanglelabels", RECTANGLE)


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        (build_task([build_result("keypointlabels", {"x": 5, "y": 5, "width": 0.3})]), "keypoint"),
        (build_task([build_result("vectorlabels", {"vertices": [{"x": 5, "y": 5}], "closed": False})]), "vector"),
        (build_task([build_result("rectanglelabels", RECTANGLE, ["cat", "dog"])]), "dog"),
        (build_task([], annotations=[], predictions=[{"result": [LABELED]}]), "predictions"),
        (build_task([], annotations=[], drafts=[{"result": [LABELED]}]), "draft"),
    ],
)
def test_skipped_labels_are_reported(task, cause, tmp_path):
    (problem,) = read_tasks(tmp_path, build_task([LABELED]), task | {"id": 77}).problems
    assert (problem.kind, problem.id, cause in problem.message) == ("unused labels", 77, True)


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        (build_task([LABELED], {"left": "a.png", "right": "b.png"}), "to_name 'image'"),
        (build_task([LABELED | {"item_index": 2}], {"image": ["a.png", "b.png"]}), "item_index 2"),
        (convert_to_minimal(build_task([LABELED], {"image": ["a.png", "b.png"]})), "JSON-MIN"),
        (convert_to_minimal(build_task([build_result("rectangle", RECTANGLE, ())])), "JSON-MIN"),
        (build_task([build_result("rectanglelabels", RECTANGLE | {"x": None})]), "region 1: x"),
        (build_task([build_result("rectanglelabels", RECTANGLE, ())]), "no class name"),
        (build_task([build_result("brushlabels", {"rle": [0, 1, 56, 128, 57]})]), "rle"),
        (build_task([LABELED | {"original_width": None}]), "original_width"),
        ({"image": "a.png", "annotations": [{"label": "cat", "coordinates": {}}]}, "not a Label Studio task"),
    ],
)
def test_ambiguous_or_invalid_task_is_rejected(task, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        read_labeled(write_json(tmp_path / "tasks.json", [task]))


def test_ground_truth_annotation_precedes_a_later_one(tmp_path):
    annotations = [{"result": [LABELED], "ground_truth": True, "updated_at": "1"}, {"result": [], "updated_at": "2"}]
    assert len(read_tasks(tmp_path, build_task([], annotations=annotations)).boxes) == 1


@pytest.mark.parametrize("is_submitted", [False, True])
def test_predictions_are_pseudo_labels_until_submitted_also_after_split(is_submitted, tmp_path):
    task = build_task([], annotations=[{"result": [LABELED], "was_cancelled": not is_submitted}])
    path = write_json(tmp_path / "tasks.json", [task | {"predictions": [{"result": [LABELED]}]}])
    (split,) = cucssod.split(path, out=tmp_path / "splits", percents=[100]).splits
    assert [read_labeled(source).pseudo_labeled for source in (path, split.labeled)] == [not is_submitted] * 2
