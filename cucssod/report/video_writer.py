"""Encoding drawn frames as an H.264 video in an MP4 file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

TIME_BASE = Fraction(1, 90_000)
ENCODER_OPTIONS = {"preset": "ultrafast", "crf": "23"}  # A slower preset would cost more than a small model.
WriteFrame = Callable[[np.ndarray, float], None]  # receives RGB pixels [h, w, 3] and the time in seconds


@contextmanager
def open_video_writer(
    path: Path, size: tuple[int, int], frame_rate: Fraction, pixel_aspect_ratio: Fraction | None
) -> Iterator[WriteFrame]:
    """Yield the function that appends a frame, resized to `size`. `path` must be in a scratch directory."""
    width, height = (side + side % 2 for side in size)  # The chroma planes have half the resolution.
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", frame_rate, options=ENCODER_OPTIONS)
        context, reformatter, last_timestamp = stream.codec_context, VideoReformatter(), -1
        context.width, context.height, context.pix_fmt, context.time_base = width, height, "yuv420p", TIME_BASE
        context.colorspace, context.color_range, context.thread_type = Colorspace.ITU709, ColorRange.MPEG, "AUTO"
        if pixel_aspect_ratio:
            context.sample_aspect_ratio = pixel_aspect_ratio

        def write_frame(pixels: np.ndarray, time: float) -> None:
            nonlocal last_timestamp
            frame = reformatter.reformat(
                av.VideoFrame.from_ndarray(pixels, "rgb24"),
                width,
                height,
                "yuv420p",
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
            )
            last_timestamp = max(last_timestamp + 1, round(time / TIME_BASE))
            frame.pts, frame.time_base = last_timestamp, TIME_BASE
            container.mux(stream.encode(frame))

        yield write_frame
        container.mux(stream.encode(None))
