"""Detecting the dataset format of a file, a directory or a zip file."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from cucssod.archives import is_dir, is_file, list_files
from cucssod.data.dataset import Dataset
from cucssod.data.formats.coco import read_coco
from cucssod.data.formats.cvat import build_cvat_layout
from cucssod.data.formats.image_directory import UNSUPPORTED_SUFFIXES, build_image_dataset, list_directory_images
from cucssod.data.formats.label_studio import read_label_studio
from cucssod.data.formats.labelme import build_labelme_layout, is_labelme_file
from cucssod.data.formats.layout import Layout, ReadOptions
from cucssod.data.formats.mask_layouts import detect_list_layout, detect_mask_layout
from cucssod.data.formats.mask_listing import is_listing, read_listing
from cucssod.data.formats.pairs import list_dataset_files
from cucssod.data.formats.path_lists import LIST_SUFFIXES
from cucssod.data.formats.voc import build_voc_layout
from cucssod.data.formats.xml import read_root_tag
from cucssod.data.formats.yolo import build_yolo_layout, has_rows
from cucssod.data.formats.yolo_masks import build_semantic_layout
from cucssod.data.formats.yolo_ndjson import NDJSON_SUFFIXES, build_ndjson_layout, is_ultralytics_ndjson
from cucssod.data.formats.yolo_settings import (
    YAML_SUFFIXES,
    YoloSettings,
    apply_class_names,
    has_yaml_key,
    is_class_file_name,
    read_yolo_settings,
)
from cucssod.data.mask_names import LISTING
from cucssod.data.names import (
    IMAGE_DIRECTORIES,
    LABEL_DIRECTORIES,
    find_path_split,
    find_sibling_directories,
    get_base_name,
    get_pairing_key,
    is_image,
    is_video,
    parse_split_name,
)
from cucssod.errors import InputError
from cucssod.files import read_head

HEAD_BYTES = 2**20
MAX_SAMPLED_FILES = 200  # per file type, to check whether any contains labels
ARCHIVE_SUFFIXES = (".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar")
# AVI, Matroska, and the brands of MP4 and QuickTime, in a head without zero bytes. HEIF and AVIF have other brands.
VIDEO_SIGNATURE = re.compile(rb"(?s)RIFF.{0,4}AVI |\x1aE\xdf\xa3|.{0,4}ftyp(iso|mp4|avc1|qt  |M4V|3gp)")


def detect_layout(path: Path, options: ReadOptions) -> Layout:
    absolute, suffix = Path(os.path.abspath(path)), path.suffix.lower()
    if is_dir(path):
        return _detect_directory_layout(path, absolute, options)
    if not is_file(path):
        raise InputError(f"{path}: no such file or directory. Check the path.")
    if suffix == ".xml":
        if read_root_tag(path) == "annotations":
            return build_cvat_layout(path, options.task)
        return build_voc_layout(path, absolute.parent, options.image_directories, options.task)
    if is_image(path.name):
        return Layout("images", {"": partial(build_image_dataset, path, absolute.parent, [path.name])})
    if suffix in LIST_SUFFIXES and (layout := detect_list_layout(path, options)):
        return layout
    if is_class_file_name(path.name):
        return _build_yolo_layout(path, absolute.parent, absolute, options)
    if suffix == ".txt":
        raise InputError(f"{path} is one file of a dataset. Give the directory that holds the images and their labels.")
    head = read_head(path, HEAD_BYTES)
    if is_video(path.name) or VIDEO_SIGNATURE.match(head):
        return Layout("images", {"": partial(build_image_dataset, path, absolute.parent, [], [path.name])})
    if suffix != ".json" and not re.match(rb"[\xef\xbb\xbf\xfe\xff\s]*[\[{]", head):
        raise InputError(f"{path} {_describe_unsupported_file(suffix)}")
    if is_ultralytics_ndjson(path):
        return build_ndjson_layout(path, options)
    if is_listing(path):
        return Layout("masks", {"": partial(read_listing, path, options)})
    if re.match(rb"[^\w[{]*\[\s*\{", head) and not _is_coco_results(head):
        return Layout("label-studio", {"": partial(read_label_studio, path, options.image_directories, options.task)})
    if suffix == ".json" and is_labelme_file(path):
        return build_labelme_layout(path, absolute.parent, options)
    return Layout("coco", {"": partial(_read_coco_file, path, options)})


def _read_coco_file(path: Path, options: ReadOptions) -> Dataset:
    directories = options.image_directories
    return read_coco(path, annotations=options.needs_labels, image_directories=directories, task=options.task)


def _describe_unsupported_file(suffix: str) -> str:
    if suffix in UNSUPPORTED_SUFFIXES:
        return f"is an image in a format that is not read ({suffix}). Convert it to JPEG or PNG."
    if suffix in ARCHIVE_SUFFIXES:
        return "is an archive, but only zip files are read in place. Extract it, and give the directory."
    return (
        "is not in a supported format. Give a directory, a zip file, an image, a video, a list of images, or labels "
        "as COCO JSON, Label Studio JSON, LabelMe JSON, XML, YAML or Ultralytics NDJSON."
    )


def _build_yolo_layout(source: Path, root: Path, class_file: Path, options: ReadOptions) -> Layout:
    settings = apply_class_names(class_file, read_yolo_settings(class_file), options.class_names)
    # A file above the directory that was given describes more than that directory.
    if not class_file.is_relative_to(root):
        settings = replace(settings, sources={})
    is_label_directory = "labels" in (root.name.lower(), root.parent.name.lower()) and not settings.sources
    may_have_masks = class_file.suffix.lower() in YAML_SUFFIXES and not is_label_directory
    if may_have_masks and (layout := build_semantic_layout(source, root, settings, options)):
        return layout
    return build_yolo_layout(source, root, settings, options.image_directories, options.task)


def _is_coco_results(head: bytes) -> bool:
    """Return whether a JSON list has the keys of COCO results, and none of a Label Studio export."""
    keys = set(re.findall(rb'"(\w+)"\s*:', head))
    return {b"image_id", b"category_id"} <= keys and not keys & {b"data", b"annotations", b"annotation_id"}


def _detect_directory_layout(source: Path, root: Path, options: ReadOptions) -> Layout:
    names = list_dataset_files(root)
    # A zip file often has a single top-level directory that contains the dataset.
    while names and all(name.startswith(top := names[0].partition("/")[0] + "/") for name in names):
        if parse_split_name(top[:-1]) or top[:-1].lower() in IMAGE_DIRECTORIES + LABEL_DIRECTORIES:
            break
        root, names = root / top, [name.removeprefix(top) for name in names]
    if LISTING in names and is_listing(root / LISTING):
        return detect_layout(root / LISTING, options)
    files = [f"{root.as_posix()}/{name}" for name in sorted(names, key=lambda name: name.count("/"))]
    nearby_files = files + [
        f"{sibling.as_posix()}/{name}" for sibling in find_sibling_directories(root) for name in list_files(sibling)
    ]
    xml_files = [path for path in nearby_files if path.lower().endswith(".xml")]
    root_tags = {path: read_root_tag(Path(path)) for path in xml_files[:MAX_SAMPLED_FILES]}
    text_files = [path for path in nearby_files if path.lower().endswith(".txt")]
    # The keys are not computed for a directory without label files, which may be large.
    image_keys = (
        {get_pairing_key(path) for path in nearby_files if is_image(path)} if text_files or xml_files else set()
    )
    yolo_files = [path for path in text_files if get_pairing_key(path) in image_keys] or list(
        filter(has_rows, text_files[:MAX_SAMPLED_FILES])
    )
    class_file = (
        _find_class_file(root, files, has_label_files=bool(yolo_files))
        if yolo_files or "annotation" not in root_tags.values()
        else None
    )

    coco_files, cvat_files = _find_coco_files(files), [path for path, tag in root_tags.items() if tag == "annotations"]
    # A few label files next to a complete export are stale, and reading them would lose the other labels.
    if (coco_files or cvat_files) and 0 < 2 * max(len(yolo_files), len(xml_files) - len(cvat_files)) < len(image_keys):
        yolo_files, root_tags, class_file = [], {}, None

    if "annotation" in root_tags.values():
        if options.task == "segmentation" and (layout := detect_mask_layout(source, root, names, options)):
            return layout
        # LabelImg saves each image in whichever format was selected, and reading one would lose the rest.
        if not (yolo_only_keys := set(map(get_pairing_key, yolo_files)) - set(map(get_pairing_key, xml_files))):
            return build_voc_layout(source, root, options.image_directories, options.task)
        if set(map(get_pairing_key, xml_files)) - set(map(get_pairing_key, yolo_files)):
            raise InputError(
                f"{source} mixes formats: {len(yolo_only_keys)} images have YOLO labels alone, and others VOC XML "
                "alone. Move each kind with its images into its own directory, and give both."
            )
    if class_file and (yolo_files or (class_file.suffix.lower() in YAML_SUFFIXES and not coco_files)):
        return _build_yolo_layout(source, root, class_file, options)
    if cvat_files:
        if len(cvat_files) > 1:
            raise InputError(
                f"{source} holds {len(cvat_files)} CVAT files, such as {cvat_files[0]}. Give the one to use."
            )
        return build_cvat_layout(Path(cvat_files[0]), options.task)
    if coco_files and not _is_cucssod_file(coco_files[0]):
        return _build_coco_layout(root, coco_files, options)
    has_boxes = any(map(has_rows, yolo_files[:MAX_SAMPLED_FILES]))
    if options.detects_masks and not has_boxes and (layout := detect_mask_layout(source, root, names, options)):
        return layout
    json_files = [path for path in nearby_files if path.lower().endswith(".json")]
    if not has_boxes and any(map(is_labelme_file, json_files[:MAX_SAMPLED_FILES])):
        return build_labelme_layout(source, root, options)
    if coco_files:
        return _build_coco_layout(root, coco_files, options)
    manifests = [Path(path) for path in files if path.lower().endswith(NDJSON_SUFFIXES)][:MAX_SAMPLED_FILES]
    if not has_boxes and (manifests := list(filter(is_ultralytics_ndjson, manifests))):
        if len(manifests) > 1:
            raise InputError(
                f"{source} holds {len(manifests)} NDJSON files, such as {manifests[0]}. Give the one to use."
            )
        return build_ndjson_layout(manifests[0], options)
    if yolo_files and (options.class_names or not options.needs_labels):
        return build_yolo_layout(
            source, root, YoloSettings(dict(enumerate(options.class_names))), options.image_directories, options.task
        )
    if has_boxes:
        raise InputError(
            f"{source} has YOLO labels, but no class names. Put them into a classes.txt there, one per line from "
            "class 0, or give each in order with --classes."
        )
    return Layout("images", {"": partial(list_directory_images, source)})


def _find_class_file(root: Path, files: Sequence[str], *, has_label_files: bool) -> Path | None:
    """Return the nearest class file, preferring YAML to a list. `root` may be a dataset's train/ or train/images/."""
    ancestors: list[Path] = []
    directory = root
    while len(ancestors) < 2 and (
        parse_split_name(directory.name) or directory.name.lower() in IMAGE_DIRECTORIES + LABEL_DIRECTORIES
    ):
        ancestors.append(directory := directory.parent)
    outer_paths = [
        directory / name
        for directory in [*find_sibling_directories(root), *ancestors]
        for name in list_files(directory, deep=False)
    ]
    inner_paths = [Path(path) for path in files if is_class_file_name(get_base_name(path))]
    for paths in (inner_paths, [path for path in outer_paths if is_class_file_name(path.name)]):
        named_yamls = [path for path in paths if has_yaml_key(path, "names")]
        class_lists = [path for path in paths if has_label_files and path.suffix.lower() not in YAML_SUFFIXES]
        # A model's YAML file has `nc` too, but no splits.
        unnamed_yamls = [path for path in paths if has_yaml_key(path, "nc") and has_yaml_key(path, "train")]
        preferred = [path for path in named_yamls if path.stem.lower() == "data"][:1]
        if candidates := preferred or named_yamls or unnamed_yamls or class_lists:
            if candidates is unnamed_yamls and class_lists and class_lists[0].parent != candidates[0].parent:
                candidates = class_lists
            # LabelImg writes a list into each directory, with the classes in order of first use there.
            for other in candidates[1:]:
                if read_yolo_settings(other).classes != read_yolo_settings(candidates[0]).classes:
                    raise InputError(
                        f"{candidates[0]} and {other} number the classes differently. Give the one to use instead "
                        f"of {root}, or each by itself."
                    )
            return candidates[0]
    return None


def _find_coco_files(files: Sequence[str]) -> list[str]:
    """Return the COCO detection files, without captions and keypoints. The user's take precedence over cucssod's."""
    json_files = [path for path in files if path.lower().endswith(".json")][:MAX_SAMPLED_FILES]
    heads = {
        path: read_head(path, HEAD_BYTES)
        for path in json_files
        if not get_base_name(path).startswith(("captions_", "person_keypoints_"))
    }
    coco_files = [
        path for path, head in heads.items() if re.match(rb'(?s)[^[{]*\{.*?"(images|annotations)"\s*:\s*\[', head)
    ]
    return [path for path in coco_files if not _is_cucssod_file(path)] or coco_files


def _is_cucssod_file(path: str) -> bool:
    return b'"cucssod"' in read_head(path, HEAD_BYTES)


def _build_coco_layout(root: Path, files: Sequence[str], options: ReadOptions) -> Layout:
    relative_paths = {path: path.removeprefix(f"{root.as_posix()}/") for path in files}
    split_by_path = {
        path: parse_split_name(Path(path).stem) or find_path_split(name) for path, name in relative_paths.items()
    }
    # A file is named after its split, unless it has none or shares it with another file.
    split_names = list(split_by_path.values())
    path_by_name = {
        split if split and split_names.count(split) == 1 else relative_paths[path][:-5]: path
        for path, split in split_by_path.items()
    }
    return Layout("coco", {name: partial(_read_coco_file, Path(path), options) for name, path in path_by_name.items()})
