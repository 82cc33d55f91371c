"""A random dataset, and writers for the export format of each annotation tool."""

import json
import shutil
from dataclasses import dataclass
from xml.sax.saxutils import escape, quoteattr

import numpy as np
from PIL import Image

NAMES = ["no", "007", "traffic light", "Äpfel & <Birnen>", "自転車", "it's, ok"]


@dataclass
class ImageSpec:
    split: str
    name: str
    size: tuple
    boxes: list  # of (label, x0, y0, x1, y1)

    @property
    def stem(self):
        return self.name.rpartition(".")[0]

    def save(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", self.size, (len(self.boxes), *self.size)).save(path)


def generate_image_specs(seed, count=8):
    rng, images = np.random.default_rng(seed), []
    for image_index in range(count):
        width, height = rng.integers(40, 200, 2).tolist()
        boxes = []
        for _ in range(0 if image_index == 2 else rng.integers(1, 4)):
            (x0, x1), (y0, y1) = (sorted(rng.choice(side + 1, 2, replace=False).tolist()) for side in (width, height))
            boxes.append((int(rng.integers(len(NAMES))), x0, y0, x1, y1))
        name = f"{rng.choice(['IMG_', 'a.b ', 'größe-'])}{image_index}.{rng.choice(['jpg', 'JPG', 'png'])}"
        images.append(ImageSpec("val" if image_index % 4 == 3 else "train", name, (width, height), boxes))
    return images


def get_expected_content(images, split=None):
    return {
        image.name: (image.size, sorted((NAMES[label], *map(float, xyxy)) for label, *xyxy in image.boxes))
        for image in images
        if split in (None, image.split)
    }


def get_content(dataset):
    """Return the sizes and boxes of a located dataset, in the form of `get_expected_content`."""
    content_by_name = {}
    for index, path in enumerate(dataset.paths):
        boxes = dataset.get_image_boxes(index)
        labeled_boxes = zip(boxes.label, (boxes.xyxy.round(2) + 0).tolist(), strict=True)
        size = tuple(dataset.sizes[index].tolist())
        content_by_name[path.replace("\\", "/").rpartition("/")[2]] = (
            size,
            sorted((dataset.class_names[label], *xyxy) for label, xyxy in labeled_boxes),
        )
    return content_by_name


def write_text_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def zip_directory(directory, *, with_top_directory=False):
    base = (directory.parent, directory.name) if with_top_directory else (directory,)
    path = shutil.make_archive(str(directory), "zip", *base)
    shutil.rmtree(directory)
    return type(directory)(path)


def select_split(images, split):
    return [image for image in images if image.split == split]


def format_coco(images, first_id=1, file_name=lambda image: image.name, polygons=False):
    def encode_geometry(x0, y0, x1, y1):
        return {"segmentation": [[x0, y0, x1, y0, x0, y1]]} if polygons else {"bbox": [x0, y0, x1 - x0, y1 - y0]}

    boxes = [(image_index, box) for image_index, image in enumerate(images) for box in image.boxes]
    return json.dumps(
        {
            "images": [
                {"id": image_index, "file_name": file_name(image), "width": image.size[0], "height": image.size[1]}
                for image_index, image in enumerate(images)
            ],
            "categories": [{"id": 3 * label + first_id, "name": name} for label, name in enumerate(NAMES)],
            "annotations": [
                {
                    "id": box_index,
                    "image_id": image_index,
                    "category_id": 3 * label + first_id,
                    **encode_geometry(*xyxy),
                }
                for box_index, (image_index, (label, *xyxy)) in enumerate(boxes)
            ],
        },
        indent=1,
    )


def format_yolo(image, shape="box"):
    rows = []
    for label, *xyxy in image.boxes:
        x0, y0, x1, y1 = np.array(xyxy) / np.tile(image.size, 2)
        values = {
            "box": [(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0],
            "polygon": [x0, y0, x1, y0, x0, y1],
            "rotated": [x0, (y0 + y1) / 2, (x0 + x1) / 2, y0, x1, (y0 + y1) / 2, (x0 + x1) / 2, y1],
            "pose": [(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0, 0.1, 0.2, 0.9, 0.8],
        }[shape]
        rows.append(f"{label} " + " ".join(f"{value:.6f}" for value in values) + "\n")
    return "".join(rows)


def format_voc(image, file_name=None):
    corners = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    objects = "".join(
        f"<object><name>{escape(NAMES[label])}</name><part><name>hand</name>{corners.format(1, 1, 2, 2)}</part>\n"
        f"{corners.format(*xyxy)}</object>\n"
        for label, *xyxy in image.boxes
    )
    size = f"<size><width>{image.size[0]}</width><height>{image.size[1]}</height></size>"
    return f"<annotation>\n<filename>{file_name or image.name}</filename>\n{size}\n{objects}</annotation>\n"


def format_cvat(images, subsets=False):
    def format_shape(box_index, label, x0, y0, x1, y1):
        x, y, half_width, half_height = (x0 + x1) / 2, (y0 + y1) / 2, (x1 - x0) / 2, (y1 - y0) / 2
        element = [
            f'box xtl="{x0}" ytl="{y0}" xbr="{x1}" ybr="{y1}"',
            f'polygon points="{x0},{y0};{x1},{y0};{x0},{y1}"',
            f'ellipse cx="{x}" cy="{y}" rx="{half_height}" ry="{half_width}" rotation="90"',
            f'mask left="{x0}" top="{y0}" width="{x1 - x0}" height="{y1 - y0}" rle="0, 4"',
            f'box xtl="{x - half_height}" ytl="{y - half_width}" xbr="{x + half_height}" ybr="{y + half_width}" '
            'rotation="270"',
        ][box_index % 5]
        return f"<{element} label={quoteattr(NAMES[label])}/>\n"

    labels = "".join(f"<label><name>{escape(name)}</name></label>" for name in NAMES)
    image_elements = "".join(
        f'<image id="{image_index}" name="{image.name}" width="{image.size[0]}" height="{image.size[1]}"'
        + (f' subset="{get_cvat_subset(image)}">\n' if subsets else ">\n")
        + "".join(format_shape(image_index + box_index, *box) for box_index, box in enumerate(image.boxes))
        + '<tag label="no"/></image>\n'
        for image_index, image in enumerate(images)
    )
    meta = f"<meta><job><labels>{labels}</labels></job></meta>"
    return f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n{meta}\n{image_elements}</annotations>\n'


def get_cvat_subset(image):
    return {"train": "Train", "val": "Validation"}[image.split]


def format_yaml_names():
    return "names:\n" + "".join(f"  {label}: {name}\n" for label, name in enumerate(NAMES))


# Each function below writes `images` into `root`. Those in WITH_SPLITS separate train and val.


def write_coco_official(root, images):
    for split in ("train", "val"):
        write_text_file(root / "annotations" / f"instances_{split}2017.json", format_coco(select_split(images, split)))
        write_text_file(root / "annotations" / f"captions_{split}2017.json", '{"images": [], "annotations": []}')
    for image in images:
        image.save(root / f"{image.split}2017" / image.name)


def write_coco_roboflow(root, images):
    for split, directory in (("train", "train"), ("val", "valid")):
        write_text_file(
            root / directory / "_annotations.coco.json", format_coco(select_split(images, split), first_id=0)
        )
        for image in select_split(images, split):
            image.save(root / directory / image.name)
    write_text_file(root / "README.roboflow.txt", "Exported")


def write_coco_label_studio(root, images):
    def get_stale_path(image):
        return f"C:\\label-studio\\media\\upload\\3\\0a1b2c3d-{image.name.upper()}"

    write_text_file(root / "result.json", format_coco(images, first_id=0, file_name=get_stale_path, polygons=True))
    for image in images:
        image.save(root / "images" / image.name)


def write_yolo_ultralytics(root, images, shape="box", extra_yaml=""):
    paths = "path: ../datasets/mine\ntrain: images/train\nval: images/val\ntest:\n"
    write_text_file(root / "mine.yaml", paths + extra_yaml + format_yaml_names())
    for image in images:
        image.save(root / "images" / image.split / image.name)
        if image.boxes:
            write_text_file(root / "labels" / image.split / f"{image.stem}.txt", format_yolo(image, shape))


def write_yolo_polygons(root, images):
    write_yolo_ultralytics(root, images, "polygon")


def write_yolo_rotated(root, images):
    write_yolo_ultralytics(root, images, "rotated")


def write_yolo_pose(root, images):
    write_yolo_ultralytics(root, images, "pose", "kpt_shape: [2, 2]\n")


def write_yolo_roboflow(root, images, path_prefix="../"):
    names = json.dumps(NAMES, ensure_ascii=False)
    write_text_file(
        root / "data.yaml", f"train: {path_prefix}train/images\nval: {path_prefix}valid/images\nnc: 6\nnames: {names}\n"
    )
    for image in images:
        directory = root / image.split.replace("val", "valid")
        image.save(directory / "images" / image.name)
        write_text_file(directory / "labels" / f"{image.stem}.txt", format_yolo(image))


def write_yolo_from_windows(root, images):
    write_yolo_roboflow(root, images, path_prefix="D:\\Users\\someone\\set\\")


def write_yolo_cvat(root, images):
    write_text_file(root / "obj.names", "\n".join(NAMES))
    write_text_file(
        root / "train.txt", "".join(f"data/obj_Train_data/{image.name}\n" for image in select_split(images, "train"))
    )
    for image in images:
        image.save(root / f"obj_{get_cvat_subset(image)}_data" / image.name)
        write_text_file(root / f"obj_{get_cvat_subset(image)}_data" / f"{image.stem}.txt", format_yolo(image))


def write_yolo_lists(root, images):
    write_text_file(root / "data.yaml", "path: .\ntrain: train.txt\nValidation: Validation.txt\n" + format_yaml_names())
    for split, name in (("train", "train"), ("val", "Validation")):
        write_text_file(
            root / f"{name}.txt", "".join(f"data/images/{image.name}\n" for image in select_split(images, split))
        )
    for image in images:
        image.save(root / "images" / image.name)
        write_text_file(root / "labels" / f"{image.stem}.txt", format_yolo(image))


def write_yolo_label_studio(root, images):
    write_text_file(root / "classes.txt", "\n".join(NAMES) + "\n")
    write_text_file(root / "notes.json", json.dumps({"categories": [{"id": 0, "name": "no"}], "info": {}}))
    for image in images:
        image.save(root / "Images" / image.name)
        write_text_file(root / "Labels" / f"0a1b2c3d-{image.stem}.txt", format_yolo(image))


def write_yolo_labelimg(root, images):
    write_text_file(root / "classes.txt", "\n".join(NAMES) + "\n")
    for image in images:
        image.save(root / image.name)
        write_text_file(root / f"{image.stem}.TXT", format_yolo(image))


def write_voc_official(root, images):
    root = root / "VOCdevkit" / "VOC2007"
    for name, split_names in {"train": "train", "val": "val", "trainval": "trainval", "cat_train": "train"}.items():
        write_text_file(
            root / "ImageSets/Main" / f"{name}.txt",
            "".join(f"{image.stem}\n" for image in images if image.split in split_names),
        )
    for image in images:
        image.save(root / "JPEGImages" / image.name)
        write_text_file(root / "Annotations" / f"{image.stem}.xml", format_voc(image))


def write_voc_roboflow(root, images):
    for image in images:
        image.save(root / image.split / image.name)
        write_text_file(root / image.split / f"{image.stem}.xml", format_voc(image))


def write_voc_labelimg_renamed(root, images):
    for image, other in zip(images, images[::-1], strict=True):
        image.save(root / image.name)
        write_text_file(root / f"{image.stem}.XML", format_voc(image, file_name=other.name))


def write_cvat_task(root, images):
    write_text_file(root / "annotations.xml", format_cvat(images))
    for image in images:
        image.save(root / "images" / image.name)


def write_cvat_project(root, images):
    write_text_file(root / "annotations.xml", format_cvat(images, subsets=True))
    for image in images:
        image.save(root / "images" / get_cvat_subset(image) / image.name)


WITH_SPLITS = [
    write_coco_official, write_coco_roboflow, write_yolo_ultralytics, write_yolo_polygons, write_yolo_rotated,
    write_yolo_pose, write_yolo_roboflow, write_yolo_from_windows, write_yolo_cvat, write_yolo_lists,
    write_voc_official, write_voc_roboflow, write_cvat_project,
]  # fmt: skip
WITHOUT_SPLITS = [
    write_coco_label_studio,
    write_yolo_label_studio,
    write_yolo_labelimg,
    write_voc_labelimg_renamed,
    write_cvat_task,
]
