import json
import shutil
import sys
from collections import Counter

import pytest

import cucssod
from cucssod.data.locate import locate_images
from cucssod.data.read import read_labeled, read_unlabeled
from tests.data import exports
from tests.data.exports import generate_image_specs, write_text_file
from tests.helpers import SHARED, TINY_OPTIONS, needs_shared, read_json, write_clips, write_json


def test_every_problem_is_listed_with_its_file_and_id(tmp_path, cli):
    exports.write_coco_roboflow(tmp_path, source_images := generate_image_specs(0, count=12))
    train, path = exports.select_split(source_images, "train"), tmp_path / "train" / "_annotations.coco.json"
    coco = read_json(path)
    first = coco["annotations"][0]
    coco["annotations"] += [
        first | {"id": 100},
        first | {"id": 101, "bbox": [5, 5, 0, 9]},
        first | {"id": 102, "bbox": [5, 5, -5, 9]},
        first | {"id": 103, "bbox": [900, 5, 9, 9]},
        first | {"id": 104, "category_id": 77},
    ]
    coco["images"][5]["width"] += 1
    write_json(path, coco)
    (tmp_path / "train" / train[3].name).unlink()
    cut = tmp_path / "train" / train[4].name
    cut.write_bytes(cut.read_bytes()[:-60])
    val = read_json(val_path := tmp_path / "valid" / "_annotations.coco.json")
    val["images"].append({"id": 50, "file_name": "copy.jpg"})
    write_json(val_path, val)
    shutil.copy(tmp_path / "train" / train[0].name, tmp_path / "valid" / "copy.jpg")

    result = cli("check", tmp_path, "--json")
    problems = json.loads(result.stdout)["problems"]
    assert sorted((p["kind"], p["file"].rpartition("/")[2], p["id"]) for p in problems) == [
        ("duplicate image", "copy.jpg", None),
        ("empty box", path.name, 101),
        ("empty box", path.name, 103),
        ("invalid box", path.name, 102),
        ("invalid box", path.name, 104),
        ("missing image", train[3].name, 3),
        ("repeated box", path.name, 100),
        ("unreadable image", train[4].name, 4),
        ("wrong size", train[5].name, 5),
    ]
    assert all(problem["message"] in cli("check", tmp_path).stdout for problem in problems)


def test_one_broken_label_file_does_not_hide_the_others(tmp_path):
    exports.write_voc_roboflow(tmp_path, source_images := generate_image_specs(0))
    write_text_file(broken := tmp_path / "train" / f"{source_images[0].stem}.xml", "<annotation><object>")
    write_text_file(
        odd := tmp_path / "val" / f"{source_images[3].stem}.xml",
        exports.format_voc(source_images[3]).replace("xmax", "right"),
    )
    result = cucssod.check(tmp_path)
    assert {(p.kind, p.file) for p in result.problems} == {
        ("unreadable labels", str(broken)),
        ("invalid box", str(odd)),
    }
    assert result.images == 7


def test_boxes_that_training_skips_are_problems_and_the_terminal_groups_them(tmp_path, cli):
    exports.write_coco_roboflow(tmp_path, generate_image_specs(0))
    coco = read_json(path := tmp_path / "train" / "_annotations.coco.json")
    added = [{"iscrowd": 1}] * 30 + [{"ignore": 1}, {"accepted": False}]
    added += [{"bbox": [1, 1, -2, 2]}] * 20 + [{"category_id": 77}]
    coco["annotations"] += [coco["annotations"][0] | {"id": index} | fields for index, fields in enumerate(added, 100)]
    write_json(path, coco)
    kinds = Counter(problem["kind"] for problem in json.loads(cli("check", path, "--json").stdout)["problems"])
    assert kinds == {"crowd region": 30, "ignore region": 1, "rejected pseudo-label": 1, "invalid box": 21}
    output = cli("check", path).stdout
    assert (output.count("is a crowd"), output.count("negative width"), output.count("category_id 77")) == (5, 4, 1)
    assert "Crowd region: 25 more, 30 in total" in output and "53 problems" in output


@pytest.mark.skipif(sys.platform == "win32", reason="symbolic links need a privilege")
@pytest.mark.parametrize(
    "export",
    [
        None,
        exports.write_coco_label_studio,
        exports.write_voc_labelimg_renamed,
        exports.write_cvat_task,
        exports.write_coco_roboflow,
    ],
)
def test_dangling_link_is_one_problem_and_is_skipped(export, tmp_path, caplog):
    source_images = exports.select_split(generate_image_specs(0), "train")
    if export:
        export(tmp_path, source_images)
        shutil.rmtree(tmp_path / "valid", ignore_errors=True)
    else:
        for source_image in source_images:
            source_image.save(tmp_path / source_image.name)
    (link := next(tmp_path.rglob(source_images[0].name))).unlink()
    link.symlink_to("deleted.jpg")
    (problem,) = cucssod.check(tmp_path).problems
    assert (problem.kind, problem.file, "deleted.jpg" in problem.message) == ("unreadable image", str(link), True)
    dataset = locate_images((read_labeled if export else read_unlabeled)(tmp_path))
    assert len(dataset) == len(source_images) - 1 and f"Skipped: {link}" in caplog.text


def test_labeled_image_in_no_split_is_a_problem(tmp_path):
    exports.write_voc_official(tmp_path, source_images := generate_image_specs(0))
    for path in tmp_path.rglob("*.txt"):
        write_text_file(path, path.read_text(encoding="utf-8").replace(f"{source_images[0].stem}\n", ""))
    (problem,) = cucssod.check(tmp_path).problems
    assert (problem.kind, problem.file.endswith(source_images[0].name)) == ("unused labels", True)


def test_directory_without_labels_is_checked(shapes):
    result = cucssod.check(shapes.pool)
    assert (result.format, result.images, result.boxes, result.problems) == ("images", 24, 0, [])


@needs_shared
@pytest.mark.parametrize(
    ("name", "split", "images", "boxes", "some_classes", "problems", "scored"),
    [
        ("bccd", "", 364, 4888, {"RBC": 4155, "WBC": 372, "Platelets": 361}, 3, 87),
        ("aquarium-yolo", "", 18, 210, {"shark": 0}, 0, 6),
        ("chess-roboflow", ":test", 12, 77, {"pieces": 0, "bishop": 0}, 0, 8),
    ],
)
def test_real_exports_are_accepted_unchanged(cli, tmp_path, name, split, images, boxes, some_classes, problems, scored):
    def run_command(*arguments):
        result = cli(*arguments, "--json")
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    report = run_command("check", data := SHARED / name)
    assert (report["images"], report["boxes"], len(report["problems"])) == (images, boxes, problems)
    assert some_classes.items() <= report["classes"].items()
    (part,) = run_command("split", f"{data}{split}", "--percent", 50, "--out", tmp_path)["splits"]
    options = ["--labeled", part["labeled"], "--unlabeled", part["unlabeled"], "--steps", 3, *TINY_OPTIONS]
    run_command("train", *options, "--out", tmp_path / "run")
    assert run_command("eval", tmp_path / "run", data)["images"] == scored


def test_near_duplicates_are_listed_with_the_first_image_of_their_group(tmp_path):
    problems = cucssod.check(write_clips(tmp_path / "clips", range(3), 2)).problems
    assert [problem.kind for problem in problems] == ["near-duplicate image"] * 3
    for scene, problem in enumerate(problems):
        assert problem.file.endswith(f"{scene}-1-clips.jpg") and f"{scene}-0-clips.jpg" in problem.message
