"""The commands that run a model, on video. The stored models are untrained, so low scores count as detections."""

import shutil

import numpy as np
import pytest
from PIL import Image

import cucssod
from cucssod.data.locate import locate_images
from cucssod.data.read import read_unlabeled
from cucssod.data.video import VideoReader
from cucssod.tasks import video_inference
from tests.helpers import ROOT, SMALL_BATCH, TINY, assert_same_weights, load_checkpoint_weights, read_json, stop_after
from tests.videos import draw_frames, find_nearest_frame, frame_cache, write_video  # noqa: F401

pytestmark = pytest.mark.usefixtures("frame_cache")
STORED = ROOT / "tests" / "stored" / "v1"
DETECTOR, SEGMENTER = STORED / "run" / "model.safetensors", STORED / "masks" / "run" / "model.safetensors"
TIMES = [0, 40, 80, 500, 533, 2000, 2100]
CPU = {"device": "cpu", "precision": "fp32"}


@pytest.fixture
def clips(tmp_path, monkeypatch):
    """Return a directory with a rotated video and an image. `tmp_path / "frames"` has the same as image files."""
    monkeypatch.setattr(video_inference, "MAX_CHUNK_FRAMES", 3)
    path = write_video(tmp_path / "clips" / "gate.mov", draw_frames(len(TIMES)), TIMES, rotation=90)
    Image.fromarray(draw_frames(1, seed=1)[0]).save(tmp_path / "clips" / "0.png")
    (tmp_path / "frames").mkdir()
    shutil.copy(tmp_path / "clips" / "0.png", tmp_path / "frames")
    for frame in (reader := VideoReader(str(path))).iterate_frames():
        Image.fromarray(reader.convert_to_rgb(frame)).save(tmp_path / "frames" / f"{frame.number + 1}.png")
    return tmp_path / "clips"


def assert_drawn_video(path):
    frames = list(VideoReader(str(path)).iterate_frames())
    assert [frame.milliseconds for frame in frames] == TIMES
    assert {(frame.decoded.width, frame.decoded.height, frame.decoded.rotation) for frame in frames} == {(64, 96, 0)}


def assert_same_boxes(actual, expected):
    assert [box["image_id"] for box in actual] == [box["image_id"] for box in expected]
    assert [box["id"] for box in actual] == list(range(1, len(expected) + 1))
    np.testing.assert_allclose([box["bbox"] for box in actual], [box["bbox"] for box in expected], atol=0.05)


def test_detections_in_a_video_equal_those_in_its_frames(clips, tmp_path):
    (clips / "broken.mp4").write_bytes(b"\xff")
    result, expected = (
        cucssod.predict(DETECTOR, data, out=tmp_path / f"{data.name}-out", min_score=0.1, **CPU)
        for data in (clips, tmp_path / "frames")
    )
    assert (result.images, result.frames, result.skipped) == (8, 7, ["broken.mp4"])
    assert result.classes == expected.classes and result.boxes > 8
    coco = read_json(result.predictions)
    assert_same_boxes(coco["annotations"], read_json(expected.predictions)["annotations"])
    frames = [(image["video"], image["frame"], image["time"]) for image in coco["images"][1:]]
    assert frames == [("gate.mov", number, time / 1000) for number, time in enumerate(TIMES)]
    assert_drawn_video(result.drawings / "gate.mp4")


def test_drawn_video_without_detections_shows_the_frames(clips, tmp_path):
    for _ in range(2):  # the second call must not read the first one's output
        result = cucssod.predict(DETECTOR, clips, out=clips / "out", min_score=0.999, overwrite=True, **CPU)
    assert (result.frames, result.boxes) == (7, 0)
    reader, expected = VideoReader(str(result.drawings / "gate.mp4")), list(map(np.rot90, draw_frames(7)))
    assert [find_nearest_frame(reader.convert_to_rgb(frame), expected) for frame in reader.iterate_frames()] == [
        *range(7)
    ]


def test_masks_of_a_video_equal_those_of_its_frames(clips, tmp_path):
    result = cucssod.predict(SEGMENTER, clips / "gate.mov", out=tmp_path / "out", **CPU)
    cucssod.predict(SEGMENTER, tmp_path / "frames", out=tmp_path / "expected", draw=False, **CPU)
    pairs = read_json(result.out / "masks.json")["pairs"]
    assert [(pair["video"], round(1000 * pair["time"])) for pair in pairs] == [("gate.mov", time) for time in TIMES]
    for pair in pairs:
        expected = Image.open(tmp_path / "expected" / "masks" / f"{pair['frame'] + 1}.png")
        np.testing.assert_array_equal(Image.open(result.out / pair["mask"]), expected)
    assert_drawn_video(result.drawings / "gate.mp4")


@pytest.mark.parametrize(
    ("run", "format"),
    [(DETECTOR, "coco"), (DETECTOR, "yolo"), (DETECTOR, "label-studio"), (SEGMENTER, "coco"), (SEGMENTER, "cvat")],
)
def test_pseudo_labels_of_frames_outlive_the_cache(run, format, clips, tmp_path, frame_cache):  # noqa: F811
    cucssod.pseudolabel(run, clips, out=tmp_path / "labels", format=format, min_score=0.1, **CPU)
    shutil.rmtree(frame_cache)
    dataset = locate_images(read_unlabeled(tmp_path / "labels"))
    names = ["0.png", "gate_frame000000_0ms.jpg", "gate_frame000003_500ms.jpg", "gate_frame000005_2000ms.jpg"]
    assert [path.rpartition("/")[2] for path in dataset.paths] == names


@pytest.mark.slow
def test_training_on_video_resumes_exactly_without_the_cache(shapes, tmp_path, frame_cache):  # noqa: F811
    video = write_video(tmp_path / "pool.mp4", draw_frames(8), list(range(0, 4000, 500)))
    options = TINY | {"method": "soft-teacher", "steps": 4, "settings": SMALL_BATCH}
    cucssod.train(shapes.labeled, video, out=tmp_path / "expected", **options)
    with pytest.raises(cucssod.Interrupted):
        cucssod.train(shapes.labeled, video, out=tmp_path / "run", watch=stop_after(2), **options)
    shutil.rmtree(frame_cache)
    cucssod.train(shapes.labeled, video, out=tmp_path / "run", resume=True, **options)
    assert_same_weights(load_checkpoint_weights(tmp_path / "run"), load_checkpoint_weights(tmp_path / "expected"))
