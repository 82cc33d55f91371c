"""Small videos whose frames can be recognized after lossy compression."""

from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

TIME_BASE = Fraction(1, 1000)


@pytest.fixture
def frame_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("CUCSSOD_CACHE", str(directory := tmp_path_factory.mktemp("cache")))
    return directory


def draw_frames(count, seed=0, size=(96, 64)):
    """Return unrelated, smooth RGB frames."""
    grids = np.random.default_rng(seed).integers(30, 220, (count, 4, 6, 3), np.uint8)
    return [np.asarray(Image.fromarray(grid).resize(size, Image.Resampling.BICUBIC)) for grid in grids]


def write_video(path, frames, milliseconds=None, codec="libx264", rotation=0, is_flipped=False, **container_options):
    """Encode `frames` at the times `milliseconds`, or at 10 per second. `rotation` is counterclockwise."""
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"libx264": {"crf": "12"}, "libx265": {"x265-params": "log-level=none:crf=12:pools=none"}}
    with av.open(path, "w", container_options=container_options) as container:
        stream = container.add_stream(codec, 10, options=options.get(codec, {"b": "2M"}))
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        if milliseconds:
            stream.codec_context.time_base = TIME_BASE
        if rotation or is_flipped:
            stream.set_display_rotation(rotation, hflip=is_flipped)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = milliseconds[index] if milliseconds else 100 * index, TIME_BASE
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def find_nearest_frame(pixels, frames):
    errors = [np.abs(np.asarray(pixels, float) - frame).mean() for frame in frames]
    assert min(errors) < 6
    return int(np.argmin(errors))
