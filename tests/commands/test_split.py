import shutil

import pytest
from pycocotools.coco import COCO

import cucssod
from cucssod.data.locate import locate_images
from cucssod.data.read import read_labeled, read_unlabeled
from tests.helpers import create_random_coco, read_json, write_clips, write_json


def test_two_files_divide_the_images_and_keep_the_users_records(tmp_path):
    coco = create_random_coco(0, images=200)
    for box in coco["annotations"]:
        box["segmentation"] = [[1, 2, 3.5, 4, 5, box["id"]]]
    result = cucssod.split(
        write_json(tmp_path / "my.data.json", coco), out=tmp_path / "out", percents=[2.5, 10.0], folds=[1, 2]
    )
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == sorted(
        f"my.data.{fold}@{percent}{end}.json"
        for fold in "12"
        for percent in ("2.5", "10")
        for end in ("", "-unlabeled")
    )
    for split in result.splits:
        labeled, unlabeled = COCO(split.labeled).dataset, read_json(split.unlabeled)
        ids = {image["id"] for image in labeled["images"]}
        assert len(ids) == split.labeled_images == 2 * split.percent
        assert labeled["annotations"] == [box for box in coco["annotations"] if box["image_id"] in ids]
        assert unlabeled["images"] == [image for image in coco["images"] if image["id"] not in ids]
        assert (unlabeled["annotations"], unlabeled["categories"]) == ([], coco["categories"])


def test_splits_find_their_images_from_any_directory_and_after_a_move(shapes, tmp_path, monkeypatch):
    shutil.copytree(shapes.root, tmp_path / "project" / "data")
    monkeypatch.chdir(tmp_path / "project")
    cucssod.split("data/labeled.json", out="work/splits", percents=[25])
    monkeypatch.chdir(tmp_path)
    moved = (tmp_path / "project").rename(tmp_path / "moved")
    labeled = locate_images(read_labeled(moved / "work/splits/labeled.1@25.json"))
    unlabeled = locate_images(read_unlabeled(moved / "work/splits/labeled.1@25-unlabeled.json"))
    assert sorted(labeled.paths + unlabeled.paths) == sorted(map(str, (moved / "data/labeled").iterdir()))


def test_split_can_be_repeated_but_not_replaced_by_accident(shapes, tmp_path):
    (first,) = cucssod.split(shapes.labeled, out=tmp_path, percents=[25]).splits
    content = first.labeled.read_bytes()
    assert cucssod.split(shapes.labeled, out=tmp_path, percents=[25]).splits == [first]
    with pytest.raises(cucssod.InputError, match="--overwrite"):
        cucssod.split(shapes.labeled, out=tmp_path, percents=[50, 25], protocol="stac")
    assert first.labeled.read_bytes() == content and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(("percent", "expected_count"), [(1, 4), (25, 8), (50, 20)])
def test_frames_of_a_clip_stay_in_one_part(percent, expected_count, tmp_path):
    (fold,) = cucssod.split(write_clips(tmp_path / "clips", range(10), 4), out=tmp_path, percents=[percent]).splits
    labeled, unlabeled = (
        {image["file_name"].split("-")[0] for image in read_json(path)["images"]}
        for path in (fold.labeled, fold.unlabeled)
    )
    assert fold.labeled_images == expected_count == 4 * len(labeled) and not labeled & unlabeled


def test_single_clip_is_split_by_frame_with_a_warning(tmp_path, caplog):
    (fold,) = cucssod.split(write_clips(tmp_path / "clip", [0], 10), out=tmp_path, percents=[30]).splits
    assert fold.labeled_images == 3 and "near-duplicates" in caplog.text
