"""The separation of training and validation images, and the record of what a model was trained on."""

import shutil
from functools import partial
from pathlib import Path

import pytest

import cucssod
from cucssod.data.duplicates import Signatures, compute_signatures
from cucssod.engine.settings import ValidationSettings
from cucssod.runs import holdout, training_data
from cucssod.runs.training_record import read_training_record
from tests.helpers import read_json, write_clips, write_json


@pytest.fixture(autouse=True)
def small_holdout_limit(monkeypatch):
    monkeypatch.setattr(holdout, "MIN_IMAGES_TO_HOLD_OUT", 10)


def read_datasets(labeled, unlabeled=(), val=None, inherited=None, **settings):
    sources = training_data.DataSources(labeled, unlabeled, val, [], [], None, None)
    settings = ValidationSettings(**{"hold_out": 0.2} | settings)
    inherited = inherited or Signatures.from_digests()
    separate = partial(holdout.separate_datasets, settings=settings, seed=0, inherited=inherited)
    return training_data.read_training_data(training_data.read_labeled_parts(sources), sources, separate)


def get_scenes(dataset):
    return {int(Path(path).name.split("-")[0]) for path in dataset.paths}


def test_holdout_takes_whole_clips_and_removes_their_frames_from_the_unlabeled_data(tmp_path):
    labeled, pool = write_clips(tmp_path / "labeled", range(12), 5), write_clips(tmp_path / "pool", range(20), 2)
    data = read_datasets([labeled], [pool.parent])
    assert (len(data.labeled), len(data.val)) == (45, 15)
    assert get_scenes(data.labeled) == set(range(12)) - get_scenes(data.val)
    assert get_scenes(data.unlabeled) == set(range(20)) - get_scenes(data.val)


def test_single_clip_gives_no_holdout(tmp_path, caplog):
    data = read_datasets([write_clips(tmp_path / "labeled", [0], 30)])
    assert (len(data.labeled), data.val) == (30, None) and "near-duplicates" in caplog.text


@pytest.mark.parametrize(
    ("labeled", "val", "expected_labeled", "expected_val"),
    [
        (range(20), range(18, 24), range(18), range(18, 24)),
        (range(6), range(4, 24), range(6), range(6, 24)),
        (range(6), range(6), range(6), range(6)),
    ],
    ids=["labelled side loses less", "validation side loses less", "nothing would remain"],
)
def test_overlap_with_val_leaves_one_side(labeled, val, expected_labeled, expected_val, tmp_path, caplog):
    data = read_datasets([write_clips(tmp_path / "labeled", labeled)], val=write_clips(tmp_path / "val", val))
    assert (get_scenes(data.labeled), get_scenes(data.val)) == (set(expected_labeled), set(expected_val))
    assert len(data.signatures) == len(expected_labeled) and "validation images" in caplog.text


def test_unlabeled_set_of_only_near_duplicates_is_rejected_unless_the_comparison_is_off(tmp_path):
    labeled, val = write_clips(tmp_path / "labeled", [0]), write_clips(tmp_path / "val", [1])
    pool = write_clips(tmp_path / "pool", [1], 3).parent
    with pytest.raises(cucssod.InputError, match=r"validation\.near_duplicates=false"):
        read_datasets([labeled], [pool], val)
    assert len(read_datasets([labeled], [pool], val, near_duplicates=False).unlabeled) == 3


def test_training_images_of_the_init_model_never_validate(tmp_path):
    earlier = write_clips(tmp_path / "earlier", range(20))
    inherited = compute_signatures(list(map(str, earlier.parent.glob("*.jpg"))))
    labeled = write_clips(tmp_path / "labeled", range(30))
    assert min(get_scenes(read_datasets([labeled], inherited=inherited).val)) >= 20
    data = read_datasets([write_clips(tmp_path / "new", [40])], val=labeled, inherited=inherited)
    assert get_scenes(data.val) == set(range(20, 30))


def test_ground_truth_supersedes_pseudo_labels_and_the_unlabeled_data_for_copies_of_an_image(tmp_path):
    predicted = write_clips(tmp_path / "predicted", range(5), score=0.9)
    coco = read_json(shutil.copytree(predicted.parent, tmp_path / "corrected") / "labels.json")
    boxes = [{"id": number, "image_id": number, "category_id": 1, "bbox": [1, 2, 9, 9]} for number in (1, 2)]
    corrected = write_json(
        tmp_path / "corrected/labels.json", coco | {"images": coco["images"][:2], "annotations": boxes}
    )
    data = read_datasets([predicted, corrected], [predicted.parent])
    assert data.labeled.image_counts.tolist() == [2, 2, 2, 1, 1]
    assert (get_scenes(data.ground_truth), get_scenes(data.unlabeled)) == ({0, 1}, {2, 3, 4})


@pytest.mark.parametrize("option", ["val", "unlabeled_truth"])
def test_train_rejects_pseudo_labels_as_ground_truth(option, train, tmp_path):
    with pytest.raises(cucssod.InputError, match=f"--{option.replace('_', '-')} .* a model's predictions"):
        train(**{option: write_clips(tmp_path / "predicted", range(3), score=0.9)})


def test_model_records_its_own_images_and_those_of_its_init(train, tmp_path):
    options = {"unlabeled": (), "steps": 1}
    first = train("first", write_clips(tmp_path / "a", range(3)), **options)
    labeled = write_clips(tmp_path / "b", range(3, 5))
    second = train("second", labeled, init=first.run, **options)
    expected = compute_signatures(list(map(str, tmp_path.glob("[ab]/*.jpg"))))
    record = read_training_record(second.run / "model.safetensors")
    assert set(record.digests) == set(expected.digests) and record.thumbnails.any(axis=(1, 2)).all()
    copied = read_training_record(Path(shutil.copy(second.run / "model.safetensors", tmp_path)))
    assert set(copied.digests) == set(expected.digests) and not copied.thumbnails.any()
    shutil.rmtree(first.run)
    assert train("second", labeled, init=first.run, resume=True, **options).resumed_from_step == 1


def test_version_1_run_resumes_with_the_holdout_that_it_drew(tmp_path):
    """Version 1 holds out the images whose names have the lowest hashes, whatever they show."""
    sources = training_data.DataSources([write_clips(tmp_path / "labeled", range(6), 5)], [], None, [], [], None, None)
    separate = partial(holdout.separate_version_1_datasets, holdout_fraction=0.2, seed=0)
    data = training_data.read_training_data(training_data.read_labeled_parts(sources), sources, separate)
    assert [Path(path).name[:3] for path in data.val.paths] == ["0-1", "1-3", "1-4", "2-1", "2-3", "2-4"]
    assert len(data.labeled) == 24
