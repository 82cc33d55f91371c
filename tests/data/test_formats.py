import json
import re
import shutil
from pathlib import Path

import pytest

import cucssod
from cucssod.data.locate import locate_images
from cucssod.data.read import read_labeled, read_unlabeled
from cucssod.errors import InputError
from tests.data import exports
from tests.data.exports import (
    NAMES,
    WITH_SPLITS,
    WITHOUT_SPLITS,
    generate_image_specs,
    get_content,
    get_expected_content,
    write_text_file,
    zip_directory,
)

IMAGES = generate_image_specs(0)


def read_content(data, purpose="train", images=(), **options):
    return get_content(locate_images(read_labeled(Path(data), purpose, images, **options), images))


@pytest.mark.parametrize("packaging", ["directory", "zip", "zip with a top directory"])
@pytest.mark.parametrize("export", WITH_SPLITS + WITHOUT_SPLITS)
def test_dataset_round_trips_through_every_export(export, packaging, tmp_path):
    for seed in range(3):
        export(root := tmp_path / f"set {seed}", images := generate_image_specs(seed))
        data = root if packaging == "directory" else zip_directory(root, with_top_directory="top" in packaging)
        train, val = ("train", "val") if export in WITH_SPLITS else (None, None)
        assert read_content(data) == get_expected_content(images, train)
        assert read_content(data, "val") == get_expected_content(images, val)
        unlabeled_dataset = locate_images(read_unlabeled(data, "train"))
        assert (set(get_content(unlabeled_dataset)), len(unlabeled_dataset.boxes)) == (
            set(get_expected_content(images, train)),
            0,
        )

        report = cucssod.check(data)
        assert (report.format, report.problems) == (export.__name__.removeprefix("write_").partition("_")[0], [])
        assert (report.images, report.boxes) == (len(images), sum(len(image.boxes) for image in images))
        (split,) = cucssod.split(data, out=tmp_path / f"splits {seed}", percents=[100]).splits
        assert read_content(split.labeled) == get_expected_content(images, train)


@pytest.mark.parametrize(
    ("export", "path_suffix"),
    [
        (exports.write_yolo_roboflow, ":valid"),
        (exports.write_yolo_roboflow, "/data.yaml:val"),
        (exports.write_yolo_roboflow, "/valid"),
        (exports.write_yolo_roboflow, "/valid/images"),
        (exports.write_yolo_roboflow, "/valid/labels"),
        (exports.write_yolo_ultralytics, "/images/val"),
        (exports.write_coco_roboflow, "/valid"),
        (exports.write_voc_official, ":val"),
        (exports.write_cvat_project, "/annotations.xml:Validation"),
    ],
)
def test_split_is_selected_by_name_or_by_path(export, path_suffix, tmp_path):
    export(tmp_path, IMAGES)
    assert read_content(f"{tmp_path}{path_suffix}") == get_expected_content(IMAGES, "val")


def test_existing_path_takes_precedence_over_a_split_suffix(tmp_path):
    exports.write_voc_roboflow(tmp_path / "set", IMAGES)
    exports.write_cvat_task(tmp_path / "set:val", IMAGES)
    assert read_content(tmp_path / "set:val") == get_expected_content(IMAGES)


def test_missing_split_is_not_substituted(tmp_path):
    exports.write_coco_roboflow(tmp_path, IMAGES)
    (tmp_path / "train").rename(tmp_path / "test")
    with pytest.raises(InputError, match=r"no train split, only test, val.*:test"):
        read_content(tmp_path)
    with pytest.raises(InputError, match="no split 'dev'"):
        read_content(f"{tmp_path}:dev")


def test_missing_image_does_not_resolve_to_another_split(tmp_path):
    exports.write_coco_roboflow(tmp_path, IMAGES)
    (tmp_path / "valid" / IMAGES[3].name).rename(tmp_path / "train" / IMAGES[3].name)
    with pytest.raises(InputError, match="1 of 2 images were not found"):
        read_content(tmp_path, "val", [tmp_path])


@pytest.mark.parametrize(
    "export", [exports.write_yolo_label_studio, exports.write_voc_official, exports.write_cvat_task]
)
def test_export_without_images_requires_an_image_directory(export, tmp_path):
    export(root := tmp_path / "export", IMAGES)
    (image_directory := tmp_path / "photos").mkdir()
    for image in IMAGES:
        shutil.move(next(root.rglob(image.name)), image_directory)
    with pytest.raises(InputError, match="--images"):
        read_content(root)
    assert read_content(root, images=[image_directory]) == get_expected_content(
        IMAGES, "train" if export in WITH_SPLITS else None
    )


def test_yolo_labels_require_class_names(tmp_path):
    exports.write_yolo_labelimg(tmp_path, IMAGES)
    (tmp_path / "classes.txt").unlink()
    with pytest.raises(InputError, match="--classes"):
        read_content(tmp_path)
    assert read_content(tmp_path, classes=NAMES) == get_expected_content(IMAGES)


def test_conflicting_class_lists_are_rejected(tmp_path):
    exports.write_yolo_labelimg(tmp_path / "monday", IMAGES[:4])
    exports.write_yolo_labelimg(tmp_path / "tuesday", IMAGES[4:])
    assert read_content(tmp_path) == get_expected_content(IMAGES)
    write_text_file(tmp_path / "tuesday" / "classes.txt", "\n".join(NAMES[::-1]))
    with pytest.raises(InputError, match="number the classes differently"):
        read_content(tmp_path)


def test_directory_mixing_voc_and_yolo_is_rejected(tmp_path):
    exports.write_yolo_labelimg(tmp_path, IMAGES[:4])
    exports.write_voc_labelimg_renamed(tmp_path, IMAGES[4:])
    with pytest.raises(InputError, match="mixes formats"):
        read_content(tmp_path)


ENCODERS = {
    "byte-order mark": lambda text: ("\ufeff" + text).encode(),
    "UTF-16": lambda text: text.replace("utf-8", "utf-16").encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
    "trailing spaces": lambda text: text.replace("\n", "  \n").encode(),
}


@pytest.mark.parametrize("encoder_name", ENCODERS)
@pytest.mark.parametrize(
    "export",
    [
        exports.write_coco_official,
        exports.write_yolo_lists,
        exports.write_yolo_cvat,
        exports.write_voc_official,
        exports.write_cvat_project,
    ],
)
def test_encoding_and_whitespace_do_not_change_the_labels(export, encoder_name, tmp_path):
    export(tmp_path, IMAGES)
    for path in tmp_path.rglob("*"):
        if path.suffix in (".json", ".txt", ".yaml", ".xml", ".names"):
            path.write_bytes(ENCODERS[encoder_name](path.read_text(encoding="utf-8")))
    assert read_content(tmp_path) == get_expected_content(IMAGES, "train")


@pytest.mark.parametrize(
    "reformat_row",
    [
        lambda row: row.replace(".", ","),
        lambda row: row.replace(" ", ","),
        lambda row: row.replace(".", ",").replace(" ", ";"),
        lambda row: row.replace(" ", "\t"),
        lambda row: row.replace(" ", ".0 ", 1) + " 0.93",
        lambda row: " ".join(f'"{word}"' for word in row.split()),
    ],
)
def test_yolo_delimiters_and_number_formats_do_not_change_the_labels(reformat_row, tmp_path):
    exports.write_yolo_roboflow(tmp_path, IMAGES)
    for path in tmp_path.rglob("*.txt"):
        write_text_file(path, "\n".join(map(reformat_row, path.read_text().splitlines())))
    assert read_content(tmp_path) == get_expected_content(IMAGES, "train")


def test_decimal_commas_in_voc_read_the_same(tmp_path):
    exports.write_voc_roboflow(tmp_path, IMAGES)
    for path in tmp_path.rglob("*.xml"):
        write_text_file(path, re.sub(r"(\d)</([xy]m)", r"\1,0</\2", path.read_text(encoding="utf-8")))
    assert read_content(tmp_path) == get_expected_content(IMAGES, "train")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("0 0.5 0.5 0.1", "4 values"),
        ("6 0.5 0.5 0.1 0.1", "class 6 is not among the 6"),
        ("0.5 0.5 0.5 0.1 0.1", "class 0.5"),
        ("cat 0.5 0.5 0.1 0.1", "'cat'"),
        ("0 120 80 30 40", "120 is not a fraction"),
        ("0 0.5 0.5 -0.1 0.1", "negative"),
        ("0 nan 0.5 0.1 0.1", "'nan'"),
    ],
)
def test_a_bad_yolo_row_is_refused_with_its_file_and_line(row, cause, tmp_path):
    exports.write_yolo_labelimg(tmp_path, IMAGES)
    write_text_file(tmp_path / f"{IMAGES[0].stem}.TXT", f"0 0.5 0.5 0.1 0.1\n\n{row}\n")
    with pytest.raises(InputError, match=rf"{re.escape(IMAGES[0].stem)}\.TXT, line 3: .*{cause}"):
        read_content(tmp_path)


def test_cvat_video_tracks_are_refused(tmp_path):
    write_text_file(path := tmp_path / "annotations.xml", '<annotations><track id="0" label="car"/></annotations>')
    with pytest.raises(InputError, match="CVAT for images"):
        read_content(path)


ROW, OTHER_ROW, YAML = "0 0.5 0.5 0.2 0.2\n", "1 0.2 0.2 0.1 0.1\n", "names: [cat, dog]\n"


def build_yolo_files(*stems, images="images", labels="labels"):
    return {f"{images}/{stem}.png": None for stem in stems} | {f"{labels}/{stem}.txt": ROW for stem in stems}


def format_voc_object(file_name, name="cat", more=""):
    corners = "<bndbox><xmin>20</xmin><ymin>35</ymin><xmax>80</xmax><ymax>45</ymax></bndbox>"
    return (
        f"<Annotation><filename>{file_name}</filename><Object><name>{name}</name>{corners}{more}</Object></Annotation>"
    )


def format_coco_boxes(*names, **more):
    boxes = [{"image_id": n, "category_id": 1, "bbox": [20, 35, 60, 10], **more} for n in range(len(names))]
    images = [{"id": n, "file_name": name} for n, name in enumerate(names)]
    return json.dumps({"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "cat"}]})


def write_files(root, files):
    for number, (name, text) in enumerate(files.items()):
        exports.ImageSpec("", name, (100, 80), [0] * number).save(root / name) if text is None else write_text_file(
            root / name, text
        )
    return root


def describe_image_classes(root, purpose, images=()):
    dataset = locate_images(read_labeled(root, purpose, images), images)
    names = (
        "+".join(dataset.class_names[label] for label in dataset.get_image_boxes(index).label)
        for index in range(len(dataset))
    )
    return " ".join(f"{Path(path).stem}:{name}" for path, name in zip(dataset.paths, names, strict=True))


CLASS_LIST = {"classes.txt": "cat\ndog"}
SPLIT_LISTS = {"train.txt": "data/images/train/a.png", "val.txt": "./images/train/b.png"}
UNUSUAL_LAYOUTS = {
    "lists divide a directory named train": (
        build_yolo_files("train/a", "train/b") | SPLIT_LISTS | {"data.yaml": f"{YAML}train: train.txt\nval: val.txt"},
        "a:cat",
        "b:cat",
    ),
    "the same without YAML": (build_yolo_files("train/a", "train/b") | SPLIT_LISTS | CLASS_LIST, "a:cat", "b:cat"),
    "images named like other files": (
        build_yolo_files("license-1", "test") | CLASS_LIST,
        "license-1:cat test:cat",
        None,
    ),
    "train_images and train_labels": (
        build_yolo_files("a", images="train_images", labels="train_labels")
        | build_yolo_files("b", images="val_images", labels="val_labels")
        | CLASS_LIST,
        "a:cat",
        "b:cat",
    ),
    "one directory of labels for all splits": (
        {"images/train/a.png": None, "images/val/b.png": None}
        | {f"annotations/{n}.xml": format_voc_object(n) for n in "ab"},
        "a:cat",
        "b:cat",
    ),
    "labels whose image is gone": (
        build_yolo_files("train/2", "val/2") | {"images/train/1.png": None, "labels/val/1.txt": OTHER_ROW} | CLASS_LIST,
        "1: 2:cat",
        "2:cat",
    ),
    "an old XML file names a labelled image": (
        {"b.png": None, "b.xml": format_voc_object("b.png"), "a.xml": format_voc_object("b.png", "dog")},
        "b:cat",
        None,
    ),
    "a leftover beside an export": (
        dict.fromkeys(["a.png", "b.png", "c.png"])
        | {"x.json": format_coco_boxes("a.png", "b.png"), "c.xml": format_voc_object("c.png", "old")},
        "a:cat b:cat",
        None,
    ),
    "predictions beside the data": (
        build_yolo_files("a") | CLASS_LIST | {"runs/detect/val/b.png": None, "runs/detect/val/labels/b.txt": OTHER_ROW},
        "a:cat",
        None,
    ),
    "video frames without a suffix": (
        {"images/frame_0.PNG": None, "x.json": format_coco_boxes("frame_0")},
        "frame_0:cat",
        None,
    ),
}


@pytest.mark.parametrize("case", UNUSUAL_LAYOUTS)
def test_unusual_layouts_keep_their_labels_and_splits(case, tmp_path):
    files, train, val = UNUSUAL_LAYOUTS[case]
    root = write_files(tmp_path, files)
    assert (describe_image_classes(root, "train"), describe_image_classes(root, "val")) == (train, val or train)


def test_external_images_are_resolved_per_split(tmp_path):
    files = {"export/labels/train/1.txt": ROW, "export/labels/val/1.txt": OTHER_ROW, "export/classes.txt": "cat\ndog"}
    root = write_files(tmp_path, files | {"photos/train/1.png": None, "photos/val/1.png": None})
    assert describe_image_classes(root / "export", "val", [root / "photos"]) == "1:dog"


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (
            build_yolo_files("train/a", "valid/b") | {"data.yaml": f"{YAML}train: images/train\nval: images/val"},
            "does not exist",
        ),
        (
            build_yolo_files("a/1", "b/2") | CLASS_LIST | {"train.txt": "images/a/1.png", "val.txt": "images/b/1.png"},
            "not found",
        ),
        (build_yolo_files("a") | {"classes.txt": "cat\n\ndog\nbird"}, "blank line follows 'cat'"),
    ],
)
def test_ambiguous_layouts_are_rejected(files, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        read_content(write_files(tmp_path, files), "val")


@pytest.mark.parametrize(
    "labels",
    [
        {"a.json": format_coco_boxes("a.png", attributes={"occluded": False, "rotation": 90.0})},
        {
            "a.xml": format_voc_object(
                "a.png", more="<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
            )
        },
    ],
)
def test_cvat_rotation_attribute_is_applied_in_coco_and_voc(labels, tmp_path):
    assert read_content(write_files(tmp_path, labels | {"a.png": None})) == {
        "a.png": ((100, 80), [("cat", 45, 10, 55, 70)])
    }


def test_check_finds_one_file_in_two_splits(tmp_path):
    write_files(
        tmp_path,
        {
            "a.png": None,
            "b.png": None,
            "train.json": format_coco_boxes("a.png", "b.png"),
            "val.json": format_coco_boxes("b.png"),
        },
    )
    (problem,) = cucssod.check(tmp_path).problems
    assert (problem.kind, Path(problem.file).name) == ("duplicate image", "b.png")
