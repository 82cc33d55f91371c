"""Polygons and run lengths as masks, with pycocotools as the oracle."""

import base64
import io

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

import cucssod
from cucssod.data.outlines import rasterize_coco_counts
from cucssod.data.read import read_labeled
from cucssod.errors import InputError
from cucssod.runs.training_data import DataSources, read_labeled_parts
from tests.helpers import read_json, write_json

WIDTH, HEIGHT = 80, 50
NAMES = ["cat", "dog", "fox"]


def generate_objects(seed, count=4):
    """Return (label, vertices) pairs. Polygons overlap, intersect themselves and cross the image's edges."""
    rng = np.random.default_rng(seed)
    return [
        (int(rng.integers(3)), rng.uniform(-8, 88, (rng.integers(3, 9), 2)).clip(-8, [88, 58])) for _ in range(count)
    ]


def decode_polygon(vertices):
    return coco_mask.decode(coco_mask.frPyObjects([np.ravel(vertices).tolist()], HEIGHT, WIDTH))[..., 0] > 0


def draw_expected_mask(objects, by_area=True):
    regions = [(label, decode_polygon(vertices)) for label, vertices in objects]
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    for label, pixels in sorted(regions, key=lambda region: -region[1].sum() * by_area):
        mask[pixels] = label + 1
    return mask


def write_image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(list(path.name.encode())).integers(0, 255, (HEIGHT, WIDTH), np.uint8)).save(
        path
    )


def write_coco_annotations(root, annotations, image_count=1):
    images = [{"id": i, "file_name": f"{i}.png", "width": WIDTH, "height": HEIGHT} for i in range(image_count)]
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(NAMES)]
    annotations = [{"id": i, "image_id": 0, "category_id": 1} | fields for i, fields in enumerate(annotations)]
    write_json(root / "labels.json", {"images": images, "categories": categories, "annotations": annotations})
    return root / "labels.json"


def write_coco(root, images, encode=lambda vertices: [vertices.ravel().tolist()]):
    annotations = [
        {"image_id": index, "category_id": label + 1, "segmentation": encode(vertices)}
        for index, objects in enumerate(images)
        for label, vertices in objects
    ]
    return write_coco_annotations(root, annotations, len(images))


def count_runs(flat):
    return np.diff(np.flatnonzero(np.diff(flat, prepend=False)), prepend=0, append=len(flat)).tolist()


def write_coco_compressed(root, images):
    def encode_region(vertices):
        encoded = coco_mask.encode(np.asfortranarray(decode_polygon(vertices)))
        return encoded | {"counts": encoded["counts"].decode()}

    return write_coco(root, images, encode_region)


def write_coco_uncompressed(root, images):
    return write_coco(
        root, images, lambda v: {"size": [HEIGHT, WIDTH], "counts": count_runs(decode_polygon(v).T.ravel())}
    )


def write_yolo(root, images):
    (root / "classes.txt").write_text("\n".join(NAMES))
    for index, objects in enumerate(images):
        rows = (" ".join(map(str, [label, *(v / (WIDTH, HEIGHT)).ravel().tolist()])) for label, v in objects)
        (root / f"{index}.txt").write_text("\n".join(rows))
    return root


def format_cvat_polygon(name, vertices, attributes=""):
    return f'<polygon label="{name}" points="{";".join(f"{x},{y}" for x, y in vertices)}" {attributes}/>'


def write_cvat_elements(root, elements_per_image):
    images = (
        f'<image name="{index}.png" width="{WIDTH}" height="{HEIGHT}">{"".join(elements)}</image>'
        for index, elements in enumerate(elements_per_image)
    )
    (root / "annotations.xml").write_text(f"<annotations>{''.join(images)}</annotations>")
    return root / "annotations.xml"


def write_cvat(root, images):
    return write_cvat_elements(root, [[format_cvat_polygon(NAMES[k], v) for k, v in objects] for objects in images])


def write_cvat_masks(root, images):
    def format_mask(label, pixels):
        left, top, right, bottom = Image.fromarray(pixels).getbbox() or (0, 0, 1, 1)
        rle = ", ".join(map(str, count_runs(pixels[top:bottom, left:right].ravel())))
        box = f'left="{left}" top="{top}" width="{right - left}" height="{bottom - top}"'
        return f'<mask label="{NAMES[label]}" rle="{rle}" {box}/>'

    return write_cvat_elements(root, [[format_mask(k, decode_polygon(v)) for k, v in objects] for objects in images])


def write_label_studio(root, images):
    size = {"original_width": WIDTH, "original_height": HEIGHT, "type": "polygonlabels"}
    results = [
        [
            size | {"value": {"points": (100 * v / (WIDTH, HEIGHT)).tolist(), "polygonlabels": [NAMES[k]]}}
            for k, v in objects
        ]
        for objects in images
    ]
    tasks = [{"data": {"image": f"{i}.png"}, "annotations": [{"result": one}]} for i, one in enumerate(results)]
    write_json(root / "tasks.json", tasks)
    return root / "tasks.json"


def write_voc(root, images):
    for index, objects in enumerate(images):
        polygons = ("".join(f"<x{n}>{x}</x{n}><y{n}>{y}</y{n}>" for n, (x, y) in enumerate(v, 1)) for _, v in objects)
        items = (
            f"<object><name>{NAMES[label]}</name><polygon>{polygon}</polygon></object>"
            for (label, _), polygon in zip(objects, polygons, strict=True)
        )
        (root / f"{index}.xml").write_text(f"<annotation>{''.join(items)}</annotation>")
    return root


def write_labelme_shapes(path, shapes):
    size = {"imageWidth": WIDTH, "imageHeight": HEIGHT}
    write_json(path, {"version": "5.5.0", "shapes": shapes, "imagePath": "..\\old.png", "imageData": None} | size)


def write_labelme(root, images):
    for index, objects in enumerate(images):
        shapes = [{"label": NAMES[label], "points": v.tolist(), "shape_type": "polygon"} for label, v in objects]
        write_labelme_shapes(root / f"{index}.json", shapes)
    return root


def read_masks(data, **options):
    dataset = read_labeled(data, **options).with_class_names(["background", *NAMES])
    return [dataset.read_mask(index) for index in range(len(dataset))]


def build_square(x, y, side):
    return np.array([(x, y), (x + side, y), (x + side, y + side), (x, y + side)], float)


@pytest.fixture
def images(tmp_path):
    for index in range(6):
        write_image(tmp_path / f"{index}.png")
    return [generate_objects(seed) for seed in range(6)]


WRITERS = [
    write_coco, write_coco_compressed, write_coco_uncompressed, write_yolo, write_cvat, write_cvat_masks,
    write_label_studio, write_voc, write_labelme,
]  # fmt: skip


@pytest.mark.parametrize("write", WRITERS)
def test_masks_equal_those_of_pycocotools(write, images, tmp_path):
    expected = [draw_expected_mask(objects, by_area=write is not write_labelme) for objects in images]
    np.testing.assert_array_equal(read_masks(data := write(tmp_path, images), task="segmentation"), expected)
    result = cucssod.check(data, task="segmentation")
    assert result.pixels == dict(zip(["background", *NAMES], np.bincount(np.ravel(expected)).tolist(), strict=True))
    assert cucssod.check(data).boxes == 24


@pytest.mark.parametrize("density", [0, 0.001, 0.5, 0.999, 1])
def test_compressed_counts_decode_to_the_encoded_mask(density):
    expected = np.asfortranarray(np.random.default_rng(0).random((300, 200)) < density)
    left, _, pixels = rasterize_coco_counts(coco_mask.encode(expected)["counts"].decode(), (200, 300), (200, 300))
    np.testing.assert_array_equal(pixels.sum(), expected.sum())
    np.testing.assert_array_equal(pixels, expected[: len(pixels), left : left + pixels.shape[1]])


def test_crowds_ignore_regions_and_bare_boxes_are_ignored_beneath_objects(tmp_path, caplog):
    annotations = [
        {"segmentation": [build_square(0, 0, 30).ravel().tolist()]},
        {"segmentation": [build_square(25, 0, 10).ravel().tolist()], "iscrowd": 1},
        {"segmentation": [build_square(40, 0, 10).ravel().tolist()], "ignore": 1},
        {"segmentation": [], "bbox": [60.5, 40, 30, 5]},
    ]
    expected = np.zeros((HEIGHT, WIDTH), np.uint8)
    expected[:10, 25:35] = expected[:10, 40:50] = expected[40:45, 60:] = 255
    expected[:30, :30] = 1
    (mask,) = read_masks(write_coco_annotations(tmp_path, annotations), task="segmentation")
    np.testing.assert_array_equal(mask, expected)
    assert "annotation 3 (image 0.png)" in caplog.text and "has no polygon or mask" in caplog.text


def test_cvat_z_order_precedes_area(tmp_path):
    large, small = build_square(0, 0, 40), build_square(10, 10, 5)
    elements = [format_cvat_polygon("cat", large, 'z_order="1"'), format_cvat_polygon("dog", small, 'z_order="0"')]
    ellipse = '<ellipse label="fox" cx="60" cy="25" rx="20" ry="8" rotation="90"/>'
    (mask,) = read_masks(write_cvat_elements(tmp_path, [[*elements, ellipse]]), task="segmentation")
    assert (mask[:40, :40] == 1).all()
    ys, xs = np.mgrid[:HEIGHT, :WIDTH] + 0.5
    assert np.count_nonzero((mask == 3) != (((xs - 60) / 8) ** 2 + ((ys - 25) / 20) ** 2 < 1)) < 20


@pytest.mark.parametrize(
    ("segmentation", "message"),
    [
        ([], "has boxes, but segmentation needs"),
        ([[0, 0, 9, 0, 9, 9, 1]], "not x, y pairs"),
        ([[0, 0, 9e8, 0, 9, 9]], "longer than"),
        ([["a", 0, 9, 0, 9, 9]], "`segmentation` is invalid"),
        ({"size": [HEIGHT, WIDTH], "counts": [5, 5]}, "do not add up"),
        ({"size": [HEIGHT, WIDTH], "counts": "oooooO0"}, "do not add up"),
        ({"size": [WIDTH, HEIGHT], "counts": [5, 3995]}, "its mask is 50 x 80"),
    ],
)
def test_invalid_segmentation_is_refused(segmentation, message, tmp_path):
    path = write_coco_annotations(tmp_path, [{"bbox": [0, 0, 9, 9], "segmentation": segmentation}])
    with pytest.raises(InputError, match=message):
        read_labeled(path, task="segmentation")


def test_split_of_polygons_is_read_as_the_same_masks_without_task(images, tmp_path):
    result = cucssod.split(write_yolo(tmp_path, images), out=tmp_path / "out", percents=[50], task="segmentation")
    path = result.splits[0].labeled
    expected = [draw_expected_mask(images[int(image["file_name"][0])]) for image in read_json(path)["images"]]
    np.testing.assert_array_equal(read_masks(path), expected)
    assert len(expected) == result.splits[0].unlabeled_images == 3


@pytest.mark.parametrize(("empty", "counts"), [(None, (5, 0)), ("background", (6, 0)), ("unlabeled", (4, 2))])
def test_empty_option_applies_to_images_without_polygons(empty, counts, images, tmp_path):
    write_labelme(tmp_path, [*images[:4], []])
    parts = read_labeled_parts(DataSources([tmp_path], [], None, [], [], None, empty, "segmentation"))
    assert tuple(sum(map(len, datasets)) for datasets in parts) == counts
    assert all(len(part.masks) == len(part) for part in parts.parts)


def test_labelme_shapes_give_boxes_and_masks(tmp_path):
    write_image(tmp_path / "a.png")
    Image.fromarray(np.eye(4, dtype=np.uint8)).save(png := io.BytesIO(), "png")
    bitmap = {"shape_type": "mask", "mask": base64.b64encode(png.getvalue()).decode()}
    shapes = [
        {"label": "cat", "points": [[20, 20], [0, 0]], "shape_type": "rectangle"},
        {"label": "_background_", "points": build_square(5, 5, 5).tolist()},
        {"label": "dog", "points": [[40, 30], [43, 34]], "shape_type": "circle", "flags": {"iscrowd": True}},
        {"label": "dog", "points": [[60, 0], [63, 3]]} | bitmap,
        {"label": "fox", "points": build_square(30, 0, 4).tolist(), "group_id": 0},
        {"label": "fox", "points": build_square(40, 6, 4).tolist(), "group_id": 0},
        {"label": "__ignore__", "points": build_square(0, 0, 2).tolist()},
        {"label": "cat", "points": [[1, 1]], "shape_type": "point"},
    ]
    write_labelme_shapes(tmp_path / "a.json", shapes)
    boxes = (dataset := read_labeled(tmp_path)).boxes
    assert [dataset.class_names[label] for label in boxes.label] == ["cat", "dog", "dog", "fox", "__ignore__"]
    assert boxes.xyxy.tolist() == [[0, 0, 20, 20], [35, 25, 45, 35], [60, 0, 64, 4], [30, 0, 44, 10], [0, 0, 2, 2]]
    assert (boxes.crowd.tolist(), boxes.ignored.tolist()) == ([0, 1, 0, 0, 1], [0, 0, 0, 0, 1])
    assert [problem.id for problem in dataset.problems] == [8]

    expected = np.zeros((HEIGHT, WIDTH), np.uint8)
    expected[:20, :20], expected[5:10, 5:10], expected[:2, :2] = 1, 0, 255
    expected[:4, 60:64], expected[:4, 30:34], expected[6:10, 40:44] = 2 * np.eye(4), 3, 3
    (mask,) = read_masks(tmp_path / "a.json", task="segmentation")
    np.testing.assert_array_equal(mask[:24], expected[:24])
    assert np.count_nonzero(mask[24:] == 255) == pytest.approx(25 * np.pi, abs=4)


def test_ignore_attributes_are_read_in_each_format(tmp_path):
    write_image(tmp_path / "0.png")
    box = '<box label="cat" xtl="0" ytl="0" xbr="9" ybr="9"><attribute name="{}">true</attribute></box>'
    cvat = write_cvat_elements(tmp_path, [[box.format("ignore"), box.format("iscrowd")]])
    coco = write_coco_annotations(
        tmp_path, [{"bbox": [0, 0, 9, 9], "attributes": {key: True}} for key in ("ignore", "iscrowd")]
    )
    corners = "<xmin>0</xmin><ymin>0</ymin><xmax>9</xmax><ymax>9</ymax>"
    item = "<object><name>cat</name><{0}>1</{0}><bndbox>" + corners + "</bndbox></object>"
    (tmp_path / "0.xml").write_text(f"<annotation>{item.format('ignore')}{item.format('iscrowd')}</annotation>")
    rectangle = {"x": 0, "y": 0, "width": 9, "height": 9}
    results = [
        {"id": choice, "type": key, "from_name": key, "value": rectangle | {key: [name]}}
        for choice in ("Ignore", "Crowd")
        for key, name in (("rectanglelabels", "cat"), ("choices", choice))
    ]
    write_json(tmp_path / "tasks.json", [{"data": {"image": "0.png"}, "annotations": [{"result": results}]}])
    for path in (cvat, coco, tmp_path / "0.xml", tmp_path / "tasks.json"):
        boxes = read_labeled(path).boxes
        assert (boxes.ignored.tolist(), boxes.crowd.tolist()) == ([True, False], [False, True]), path


def test_yolo_text_predictions_score_like_the_same_results_list(images, tmp_path):
    ground_truth, rng, results = write_coco(tmp_path, images), np.random.default_rng(0), []
    (directory := tmp_path / "runs" / "detect" / "predict" / "labels").mkdir(parents=True)
    for index, objects in enumerate(images[:-1]):
        rows = []
        for label, vertices in objects:
            start, size, score = vertices.min(0) + rng.normal(0, 3, 2), np.ptp(vertices, axis=0), rng.random()
            results.append({"image_id": index, "category_id": label + 1, "bbox": [*start, *size], "score": score})
            rows.append(
                " ".join(map(str, [label, *(start + size / 2) / (WIDTH, HEIGHT), *size / (WIDTH, HEIGHT), score]))
            )
        (directory / f"{index}.txt").write_text("\n".join(rows))
    write_json(tmp_path / "results.json", results)
    expected = cucssod.evaluate(tmp_path / "results.json", ground_truth)
    assert 0.1 < expected.map < 0.9
    for source in (directory, directory.parent):
        assert cucssod.evaluate(source, ground_truth).stats == pytest.approx(expected.stats)

    with pytest.raises(InputError, match="does not number its classes"):
        cucssod.evaluate(directory, write_label_studio(tmp_path, images))
    (directory / "classes.txt").write_text("\n".join(NAMES))
    assert cucssod.evaluate(directory, tmp_path / "tasks.json").map == pytest.approx(expected.map)
    (directory / "0.txt").write_text("0 0.5 0.5 0.1 0.1")
    with pytest.raises(InputError, match="save_conf=True"):
        cucssod.evaluate(directory, ground_truth)


def test_yolo_polygon_predictions_are_scored_as_masks(images, tmp_path):
    (directory := tmp_path / "predicted").mkdir()
    result = cucssod.evaluate(write_yolo(directory, images), write_coco(tmp_path, images), task="segmentation")
    assert (result.miou, result.images) == (1, 6)


def test_check_draws_each_class_where_it_is_labelled(tmp_path):
    for index in range(40):
        Image.new("RGB", (WIDTH, HEIGHT), "white").save(tmp_path / f"{index}.png")
    path = write_coco(tmp_path, [[(2 * (index == 31), build_square(30, 20, 20))] for index in range(40)])
    for task, is_filled in ((None, False), ("segmentation", True)):
        result = cucssod.check(path, task=task, out=tmp_path / "out", overwrite=True)
        drawings = list((tmp_path / "out" / "drawn").glob("*.jpg"))
        assert len(drawings) == 24 and result.overview.is_file()
        is_drawn = np.asarray(Image.open(next(path for path in drawings if path.stem.endswith("-31")))).min(2) < 200
        assert is_drawn[240, 241] and is_drawn[240, 320] == is_filled and not is_drawn[240, 500]
    with pytest.raises(InputError, match="--overwrite"):
        cucssod.check(path, out=tmp_path / "out")
