"""Files that are corrupt, exceed a limit, or have active content."""

import random
import re
import struct
import subprocess
import sys
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import cucssod
from cucssod.archives import open_file
from cucssod.data.formats.label_studio import encode_tasks
from cucssod.data.images import read_size
from cucssod.data.locate import locate_images
from cucssod.data.read import read_labeled
from cucssod.errors import InputError
from tests.data import exports
from tests.data.exports import generate_image_specs, write_text_file
from tests.helpers import ROOT

IMAGES = generate_image_specs(1, count=4)
MUTATION_COUNT = 2000
EXPORTS = {  # the keys seed the mutations
    "coco_roboflow": exports.write_coco_roboflow,
    "yolo_lists": exports.write_yolo_lists,
    "voc_own": exports.write_voc_official,
    "cvat_project": exports.write_cvat_project,
    "zipped_yolo_roboflow": exports.write_yolo_roboflow,
    "tasks_of_yolo_labelimg": exports.write_yolo_labelimg,
}
TOKENS = [
    b"", b"-1", b"0", b"1e999", b"NaN", b"9" * 30, b"9" * 5000, b"null", b"[]", b"{}", b"true", b'"', b"\0",
    b"\xff\xfe", b"\xed\xa0\x80", b"\\ud800", b"../..", b"/", b"*a", b"&a;", b"<a>", b"\n", b",", b":", b"[" * 3000,
    "²".encode(),
]  # fmt: skip


def mutate_content(content, rng):
    for _ in range(rng.choice([1, 1, 3])):
        words = [word.span() for word in re.finditer(rb"[\w.\-]+|\[[^\[\]]*\]|.*\n", content)] or [(0, 0)]
        offset = rng.randrange(len(content) + 1)
        start, end = rng.choice(
            [rng.choice(words), rng.choice(words), (offset, offset + 1), (offset, offset + rng.randrange(200))]
        )
        other = content[slice(*rng.choice(words))]
        content = content[:start] + rng.choice([rng.choice(TOKENS), other, rng.randbytes(1)]) + content[end:]
    return content


def run_mutations(name, root):
    """Read mutated copies of an export, in a subprocess. Any exception other than InputError fails the test."""
    import resource

    resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
    EXPORTS[name](root, IMAGES)
    if name.startswith("tasks_of_"):
        dataset = locate_images(read_labeled(root))
        boxes = replace(dataset.boxes, score=np.full(len(dataset.boxes), 0.5))
        files = [root := root / "tasks.json"]
        root.write_bytes(encode_tasks(replace(dataset, boxes=boxes), dataset.file_names, "model"))
    elif name.startswith("zipped_"):
        files = [root := exports.zip_directory(root)]
    else:
        files = sorted(path for path in root.rglob("*") if path.suffix in (".json", ".txt", ".yaml", ".xml"))
    rng, rejected_count = random.Random(name), 0
    for number in range(MUTATION_COUNT):
        original = (path := rng.choice(files)).read_bytes()
        path.write_bytes(mutate_content(original, rng))
        try:
            cucssod.check(root) if number % 4 == 0 else locate_images(
                read_labeled(root, ("train", "val")[number % 4 == 1])
            )
        except InputError:
            rejected_count += 1
        path.write_bytes(original)
    print(rejected_count)


@pytest.mark.skipif(sys.platform != "linux", reason="the memory limit needs Linux")
@pytest.mark.parametrize("name", EXPORTS)
@pytest.mark.slow
def test_mutated_files_are_read_or_raise_input_error(name, tmp_path):
    call = f"from tests.data.test_limits import *; run_mutations({name!r}, Path({str(tmp_path / 'set')!r}))"
    process = subprocess.run([sys.executable, "-c", call], cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert process.returncode == 0, process.stderr[-3000:]
    assert 0.1 * MUTATION_COUNT < int(process.stdout) < MUTATION_COUNT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_xml_entities_are_refused(encoding, tmp_path):
    write_text_file(other := tmp_path / "other.txt", "contents of another file")
    doctype = f'<!DOCTYPE annotation [<!ENTITY name SYSTEM "{other.as_uri()}">]>'
    (path := tmp_path / "a.xml").write_text(doctype + exports.format_voc(IMAGES[0], "&name;"), encoding=encoding)
    with pytest.raises(InputError, match="entities"):
        read_labeled(path)


def test_yaml_tags_are_not_executed(tmp_path):
    exports.write_yolo_ultralytics(
        tmp_path, IMAGES, extra_yaml=f"download: !!python/object/apply:os.mkdir ['{tmp_path}/ran']\n"
    )
    assert cucssod.check(tmp_path).images == 4
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{"images": [], "info":' + "[" * 10**7),
        ("a.xml", "<annotations>" + "<a>" * 10**5 + "</a>" * 10**5 + "</annotations>"),
        ("a.yaml", "names: " + "[" * 10**5),
    ],
    ids=["json", "xml", "yaml"],
)
def test_deep_nesting_is_refused(name, text, tmp_path):
    write_text_file(tmp_path / name, text)
    with pytest.raises(InputError, match="nested"):
        read_labeled(tmp_path / name)


@pytest.mark.skipif(sys.platform == "win32", reason="the file would take its whole size on disk")
@pytest.mark.parametrize("name", ["a.json", "a.xml", "a.yaml", "classes.txt"])
def test_a_file_past_the_size_limit_is_refused_unread(name, tmp_path):
    with (tmp_path / name).open("wb") as file:
        file.truncate(5 * 2**30)
    with pytest.raises(InputError, match="the limit for such a file"):
        read_labeled(tmp_path / name)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(("side", "allowed"), [(15_000, True), (16_000, False), (60_000, False)])
def test_an_image_past_the_pixel_limit_is_refused_from_its_header(side, allowed, tmp_path):
    def encode_chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = encode_chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0))
    (path := tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + encode_chunk(b"IDAT"))
    if allowed:
        assert read_size(str(path)) == (side, side)
    else:
        with pytest.raises(InputError, match="250,000,000 pixels"):
            read_size(str(path))


def test_postscript_with_an_image_suffix_is_not_opened(tmp_path):
    write_text_file(path := tmp_path / "a.jpg", "%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n%%EndComments\n")
    with pytest.raises(InputError, match="cannot be read as an image"):
        read_size(str(path))


def test_file_names_cannot_escape_the_output_directory(tmp_path):
    (inner := tmp_path / "a" / "b").mkdir(parents=True)
    with zipfile.ZipFile(inner / "set.zip", "w") as archive:
        archive.writestr("labels.json", exports.format_coco(IMAGES, file_name=lambda image: f"../../{image.name}"))
        archive.writestr("../../outside.txt", "")
    before = set(tmp_path.rglob("*"))
    cucssod.check(inner / "set.zip")
    cucssod.split(inner / "set.zip", out=inner / "out", percents=[50])
    assert {Path(*path.relative_to(inner).parts[:1]) for path in set(tmp_path.rglob("*")) - before} == {Path("out")}


def test_zip_entry_with_a_false_size_is_rejected_before_allocation(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "data.zip", "w") as archive:
        archive.writestr("classes.txt", "cat")
        archive.getinfo("classes.txt").compress_size = 2**31 - 2
    with pytest.raises(OSError, match="larger than the zip file"):
        open_file(path / "classes.txt")
