import gc
import os
import zipfile

import numpy as np
import pytest
from PIL import Image

import cucssod
from cucssod.data import frame_cache as frame_cache_module
from cucssod.data.copies import get_relative_names
from cucssod.data.locate import locate_images
from cucssod.data.read import read_unlabeled
from cucssod.data.video import VideoReader
from cucssod.errors import InputError
from tests.videos import draw_frames, find_nearest_frame, frame_cache, write_video  # noqa: F401

pytestmark = pytest.mark.usefixtures("frame_cache")
FRAMES = draw_frames(30)


def decode_video(path):
    reader = VideoReader(str(path))
    decoded = [(frame.milliseconds, reader.convert_to_rgb(frame)) for frame in reader.iterate_frames()]
    return *map(list, zip(*decoded, strict=True)), reader.warning


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "libx264"), ("a.mov", "libx265"), ("a.mkv", "libx264"), ("a.ts", "libx264"), ("a.webm", "libvpx")],
)
def test_variable_frame_rate_gives_each_frame_with_its_time(name, codec, tmp_path):
    expected_times = [0, 40, 80, 500, 533, 2000, 2100, 2110]
    times, frames, warning = decode_video(write_video(tmp_path / name, FRAMES[:8], expected_times, codec))
    assert (times, warning) == (expected_times, "")
    assert [find_nearest_frame(pixels, FRAMES) for pixels in frames] == list(range(8))


@pytest.mark.parametrize("name", ["a.avi", "a.h264"])
def test_containers_without_presentation_times_use_the_frame_rate(name, tmp_path):
    times, _, warning = decode_video(write_video(tmp_path / name, FRAMES))
    assert (times, warning) == (list(range(0, 3000, 100)), "")


@pytest.mark.parametrize("is_flipped", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_frames_are_upright(degrees, is_flipped, tmp_path):
    _, (pixels,), _ = decode_video(write_video(tmp_path / "a.mp4", FRAMES[:1], rotation=degrees, is_flipped=is_flipped))
    assert find_nearest_frame(pixels, [np.rot90(FRAMES[0], degrees // 90)[:, :: -1 if is_flipped else 1]]) == 0


@pytest.mark.parametrize(
    ("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {}), ("a.ts", {})]
)
def test_truncated_video_is_named_and_used_up_to_its_end(name, options, tmp_path):
    path = write_video(tmp_path / name, FRAMES, **options)
    os.truncate(path, path.stat().st_size * 2 // 3 | 1)
    _, frames, warning = decode_video(path)
    assert 10 < len(frames) < 25 and f"{path} is truncated" in warning
    assert [find_nearest_frame(pixels, FRAMES) for pixels in frames[:8]] == list(range(8))
    for _ in range(2):  # the second call reads the cache
        result = cucssod.check(path)
        assert [(problem.kind, problem.message) for problem in result.problems] == [("damaged video", warning)]
        assert result.images >= 3


@pytest.mark.parametrize(
    "content",
    ["ffconcat version 1.0\nfile other.ts\n", "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{}\n#EXT-X-ENDLIST\n"],
)
def test_playlist_is_not_followed(content, tmp_path):
    (tmp_path / "list.mp4").write_text(content.format(write_video(tmp_path / "other.ts", FRAMES)))
    with pytest.raises(InputError, match=r"list\.mp4 cannot be read as a video"):
        read_unlabeled(tmp_path / "list.mp4")


def test_pool_has_images_and_sampled_frames_without_near_duplicates(tmp_path):
    black = np.zeros_like(FRAMES[0])
    scenes = [FRAMES[0], FRAMES[0], FRAMES[1], black, black, FRAMES[0], FRAMES[2]]
    write_video(tmp_path / "day 1" / "gate.mp4", [scene for scene in scenes for _ in range(5)])
    Image.fromarray(FRAMES[9]).save(tmp_path / "photo.png")
    dataset = locate_images(read_unlabeled(tmp_path))
    frame_names = [f"day 1/gate.mp4/gate_frame{number:06d}_{100 * number}ms.jpg" for number in (0, 10, 15, 30)]
    assert dataset.file_names == get_relative_names(dataset.paths) == ["photo.png", *frame_names]
    assert [find_nearest_frame(Image.open(path), [*FRAMES, black]) for path in dataset.paths] == [9, 0, 1, 30, 2]
    result = cucssod.check(tmp_path)
    assert (result.images, result.videos, result.problems) == (5, 1, [])


def test_frames_that_repeat_much_later_are_dropped(tmp_path):
    assert cucssod.check(write_video(tmp_path / "a.mp4", 2 * FRAMES, list(range(0, 30_000, 500)))).images == 30


def test_decoded_frames_are_freed_without_the_garbage_collector(tmp_path):
    def count_unreachable_objects(frame_count):
        path = write_video(tmp_path / f"{frame_count}.mp4", FRAMES[:frame_count], rotation=90)
        gc.collect()
        gc.disable()
        try:
            decode_video(path)
            return gc.collect()
        finally:
            gc.enable()

    assert count_unreachable_objects(30) <= count_unreachable_objects(2)


def test_video_in_a_zip_file_is_read(tmp_path):
    with zipfile.ZipFile(tmp_path / "clips.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(write_video(tmp_path / "a.mp4", FRAMES), "clips/a.mp4")
    assert cucssod.check(tmp_path / "clips.zip").images == 6


def test_cache_entry_is_reused_until_it_or_its_video_changes(tmp_path, monkeypatch):
    def read_paths(name="a.mp4"):
        return locate_images(read_unlabeled(tmp_path / name)).paths

    write_video(tmp_path / "a.mp4", FRAMES[:10])
    first_path, last_path = read_paths()
    os.utime(first_path, (0, 0))
    assert os.stat(read_paths()[0]).st_mtime == 0
    os.remove(last_path)
    assert read_paths() == [first_path, last_path]
    write_video(tmp_path / "a.mp4", FRAMES[10:15])
    assert [find_nearest_frame(Image.open(path), FRAMES) for path in read_paths()] == [10]

    os.utime(os.path.join(os.path.dirname(first_path), frame_cache_module.INDEX_NAME), (0, 0))
    write_video(tmp_path / "b.mp4", FRAMES[:1])
    assert len(read_paths("b.mp4")) == 1 and not os.path.exists(first_path)
