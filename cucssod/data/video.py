"""Decoding a video file into upright frames."""

from collections.abc import Iterator
from contextlib import ExitStack
from fractions import Fraction
from typing import NamedTuple, NoReturn

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from cucssod.archives import open_stream
from cucssod.data.images import MAX_PIXELS, ImageError

# FFmpeg detects the format from the content. Playlists, scripts and image patterns would open other files or URLs.
DEMUXERS = "mov,matroska,avi,asf,flv,mpeg,mpegts,mpegvideo,m4v,ogg,mxf,h264,hevc,mjpeg,jpeg_pipe,ivf,dv"
IDENTITY_MATRIX = (1, 0, 0, 1)
DEFAULT_FRAME_RATE = 25
TRANSPORT_PACKET_SIZES = (188, 192, 204)
MAX_MISSING_SECONDS = 0.5  # containers round their duration, and may include the delay of the first frame


class VideoError(ImageError):
    """No frame of a video file can be decoded."""


class Frame(NamedTuple):
    number: int  # from 0, in presentation order
    time: float  # in seconds from the start of the video
    decoded: av.VideoFrame

    @property
    def milliseconds(self) -> int:
        return round(1000 * self.time)


class VideoReader:
    """Iterates once over the frames of a file. Memory does not depend on the file's length."""

    def __init__(self, path: str) -> None:
        self.path, self.frame_count, self.last_time = path, 0, 0.0
        self.frame_rate = Fraction(DEFAULT_FRAME_RATE)
        self.duration = 0.0  # as the container declares it; 0 if unknown
        self.pixel_aspect_ratio: Fraction | None = None  # of the upright frames; None if it is unknown
        self._display_matrix = IDENTITY_MATRIX
        self._damage = ""
        self._reformatter = VideoReformatter()

    @property
    def warning(self) -> str:
        """After the last frame, the message for a truncated or damaged file, or else ""."""
        return self._damage and (
            f"{self.path} is truncated or damaged ({self._damage}). Its {self.frame_count} readable frames, up to "
            f"{self.last_time:.2f} s, are used. Copy the file again to use all."
        )

    def iterate_frames(self) -> Iterator[Frame]:
        """Yield each frame that can be decoded. Raise VideoError if there is none."""
        with ExitStack() as stack:
            try:
                container = stack.enter_context(self._open_container(stack))
                yield from self._assign_times(container)
            except (av.FFmpegError, OSError, UnicodeError) as error:
                self._damage = str(getattr(error, "strerror", None) or error)
        if not self.frame_count:
            raise VideoError(
                f"{self.path} cannot be read as a video ({self._damage or 'it has no frames'}). It may be truncated "
                "before its index, or a playlist, which is not followed. Replace or remove it."
            )

    def convert_to_rgb(self, frame: Frame) -> np.ndarray:
        """Return the pixels [h, w, 3] as a player shows them: rotated and flipped by the display matrix."""
        pixels = self._reformatter.reformat(frame.decoded, format="rgb24").to_ndarray()
        a, b, c, d = self._display_matrix
        if abs(b) > abs(a):
            pixels, a, d = pixels.transpose(1, 0, 2), c, b
        return np.ascontiguousarray(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])

    def _open_container(self, stack: ExitStack) -> InputContainer:
        file = stack.enter_context(open_stream(self.path))
        options = {"format_whitelist": DEMUXERS, "protocol_whitelist": "none"}
        return av.open(file, "r", container_options=options, io_open=_reject_other_file)

    def _assign_times(self, container: InputContainer) -> Iterator[Frame]:
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            self._damage = "it has no video stream in a known codec"
            return
        stream.codec_context.thread_type = "AUTO"
        stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
        if rate := stream.guessed_rate or stream.average_rate:
            self.frame_rate = Fraction(rate.numerator, rate.denominator)
        self.duration = _get_declared_duration(container, stream)
        first_time = None
        for decoded in self._decode_packets(container, stream):
            # `side_data` forms a reference cycle with its frame, so reading it of each frame would accumulate them.
            if not self.frame_count:
                a, b, _, _ = self._display_matrix = _read_display_matrix(decoded)
                if ratio := stream.sample_aspect_ratio:
                    exponent = -1 if abs(b) > abs(a) else 1
                    self.pixel_aspect_ratio = Fraction(ratio.numerator, ratio.denominator) ** exponent
            time = decoded.time
            # AVI stores no presentation times, and a raw stream no times at all.
            if container.format.name == "avi" or time is None:
                time = None if decoded.dts is None else float(decoded.dts * stream.time_base)
            next_time = self.last_time + 1 / self.frame_rate if self.frame_count else 0.0
            # The times of joined recordings may jump back.
            if time is not None and (first_time is None or time - first_time <= self.last_time):
                first_time = time - next_time
            self.last_time = next_time if time is None or first_time is None else time - first_time
            self.frame_count += 1
            yield Frame(self.frame_count - 1, self.last_time, decoded)

    def _decode_packets(self, container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
        """Yield the frames of `stream`, and record any damage. A packet that cannot be decoded is skipped."""
        end_time, start_time = 0.0, max(0, container.start_time or 0) / av.time_base
        try:
            for packet in container.demux():  # The duration is that of the longest stream, which may be audio.
                if (timestamp := packet.dts if packet.pts is None else packet.pts) is not None and packet.time_base:
                    end_time = max(end_time, float((timestamp + (packet.duration or 0)) * packet.time_base))
                if packet.stream_index == stream.index and packet.size:
                    self._damage = self._damage or "a frame is incomplete" * packet.is_corrupt
                    yield from self._decode_packet(stream, packet)
        except (av.FFmpegError, OSError) as error:
            self._damage = str(error.strerror)
        yield from self._decode_packet(stream, None)
        # A transport stream declares no duration.
        if container.format.name == "mpegts" and all((container.size or 0) % size for size in TRANSPORT_PACKET_SIZES):
            self._damage = "its last packet is incomplete"
        if end_time and end_time < self.duration - min(MAX_MISSING_SECONDS, 0.1 + 0.1 * self.duration):
            self._damage = f"it ends after {end_time - start_time:.2f} s of {self.duration:.2f} s"

    def _decode_packet(self, stream: av.VideoStream, packet: av.Packet | None) -> list[av.VideoFrame]:
        """Return the frames that `packet` completes. None flushes the decoder."""
        try:
            frames = stream.codec_context.decode(packet)
        except av.FFmpegError as error:
            self._damage = str(error.strerror)
            return []
        for frame in frames:
            frame.time_base = stream.time_base
        return frames


def _read_display_matrix(frame: av.VideoFrame) -> tuple[int, int, int, int]:
    """Return (a, b, c, d), which show the stored pixel (x, y) at (a x + c y, b x + d y)."""
    if (side_data := frame.side_data.get("DISPLAYMATRIX")) is None:
        return IDENTITY_MATRIX
    a, b, _, c, d = np.frombuffer(bytes(side_data), np.int32)[:5].tolist()
    return a, b, c, d


def _get_declared_duration(container: InputContainer, stream: av.VideoStream) -> float:
    if container.format.name == "avi":  # FFmpeg shortens its duration to fit the file size.
        return float(stream.frames * stream.time_base)
    return 0 if container.duration_estimation_method == "bitrate" else (container.duration or 0) / av.time_base


def _reject_other_file(url: str, flags: int, options: dict[str, str]) -> NoReturn:
    raise PermissionError(None, "it refers to another file")
