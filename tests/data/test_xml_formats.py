"""The fields of CVAT XML and Pascal VOC that change a box."""

import math

import numpy as np
import pytest

from cucssod.data.read import read_labeled
from tests.data.exports import write_text_file

BOX = '<box label="cat" xtl="1" ytl="2" xbr="5" ybr="8" {}/>'
POLYGON = '<polygon label="{}" points="{}" group_id="{}"/>'
BNDBOX = "<bndbox><xmin>1</xmin><ymin>2</ymin><xmax>5</xmax><ymax>8</ymax></bndbox>"


def read_cvat(directory, shapes, labels=""):
    image = f'<image name="a.png" width="60" height="40">{shapes}</image>'
    write_text_file(
        directory / "a.xml", f"<annotations><meta><job><labels>{labels}</labels></job></meta>{image}</annotations>"
    )
    return read_labeled(directory / "a.xml")


def read_voc(directory, *objects, wrapper="{}"):
    content = "".join(f"<object><name>cat</name>{fields}</object>" for fields in objects)
    write_text_file(directory / "a.xml", f"<annotation>{wrapper.format(content)}</annotation>")
    return read_labeled(directory / "a.xml")


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ('<mask label="cat" left="10" top="20" width="4" height="4" rle="5, 2, 2, 1, 6"/>', [[11, 21, 13, 23]]),
        (POLYGON.format("cat", "1,2;3,4", 1) + POLYGON.format("cat", "7,7;9,8", 1), [[1, 2, 9, 8]]),
        (POLYGON.format("cat", "1,2;3,4", 1) + POLYGON.format("dog", "7,7;9,8", 1), [[1, 2, 3, 4], [7, 7, 9, 8]]),
        (POLYGON.format("cat", "1,2;3,4", 0) + POLYGON.format("cat", "7,7;9,8", 0), [[1, 2, 3, 4], [7, 7, 9, 8]]),
        (POLYGON.format("cat", "1,2;3,4", 1) + BOX.format('group_id="1"'), [[1, 2, 5, 8]]),
        (BOX.format('outside="1"') + BOX.format('outside="0"'), [[1, 2, 5, 8]]),
    ],
    ids=["uncropped mask", "parts", "group of two classes", "no group", "outline with its box", "outside"],
)
def test_cvat_shapes_give_one_box_per_object(shapes, expected, tmp_path):
    assert read_cvat(tmp_path, shapes).boxes.xyxy.tolist() == expected


def test_cvat_labels_without_boxes_are_not_classes(tmp_path):
    types = {"night": "tag", "dog": "any", "pose": "skeleton", "nose": "points"}
    labels = "".join(f"<label><name>{name}</name><type>{kind}</type></label>" for name, kind in types.items())
    assert read_cvat(tmp_path, BOX.format(""), labels).class_names == ["dog", "cat"]


@pytest.mark.parametrize(("source", "expected"), [("auto", True), ("semi-auto", False), ("manual", False)])
def test_cvat_shapes_are_pseudo_labels_until_one_is_edited(source, expected, tmp_path):
    assert (
        read_cvat(tmp_path, BOX.format('source="auto"') + BOX.format(f'source="{source}"')).pseudo_labeled == expected
    )


def test_crowd_attributes_mark_crowds(tmp_path):
    shapes = [BOX.format("").replace("/>", f'><attribute name="is_crowd">{flag}</attribute></box>') for flag in (1, 0)]
    assert read_cvat(tmp_path, "".join(shapes)).boxes.crowd.tolist() == [True, False]
    attribute = "<attributes><attribute><name>is_crowd</name><value>True</value></attribute></attributes>"
    dataset = read_voc(tmp_path, BNDBOX + attribute, f"{BNDBOX}<iscrowd>1</iscrowd>", f"{BNDBOX}<iscrowd>0</iscrowd>")
    assert dataset.boxes.crowd.tolist() == [True, True, False]


@pytest.mark.parametrize("wrapper", ["{}", "<objects>{}</objects>"])
@pytest.mark.parametrize(
    ("fields", "box_count"),
    [
        (BNDBOX * 2, 2),
        (f"<robndbox><cx>3</cx><cy>5</cy><w>6</w><h>4</h><angle>{math.pi / 2}</angle></robndbox>", 1),
        ("<polygon><x1>1</x1><y1>2</y1><x2>5</x2><y2>3</y2><x3>2</x3><y3>8</y3></polygon>", 1),
    ],
)
def test_voc_shapes_give_their_boxes(fields, box_count, wrapper, tmp_path):
    np.testing.assert_allclose(read_voc(tmp_path, fields, wrapper=wrapper).boxes.xyxy, [[1, 2, 5, 8]] * box_count)


def test_voc_objects_are_pseudo_labels_if_all_have_a_score(tmp_path):
    scored = f"{BNDBOX}<confidence>0.8</confidence>"
    assert read_voc(tmp_path, scored, scored).pseudo_labeled
    assert not read_voc(tmp_path, scored, BNDBOX).pseudo_labeled
