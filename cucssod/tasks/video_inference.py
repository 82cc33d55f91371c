"""Inference on every frame of videos, for every task. Decoding, inference and writing overlap, a chunk at a time."""

import logging
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import batched, groupby
from operator import attrgetter
from pathlib import Path

import numpy as np

from cucssod.data.copies import with_distinct_stems
from cucssod.data.dataset import Annotations
from cucssod.data.frame_names import build_frame_name
from cucssod.data.video import VideoError, VideoReader
from cucssod.errors import InputError
from cucssod.loading.image_reader import InMemoryDataset
from cucssod.report.video_writer import WriteFrame, open_video_writer
from cucssod.tasks.inference import InferenceJob

log = logging.getLogger(__name__)
MAX_CHUNK_FRAMES, MAX_CHUNK_BYTES = 64, 96 * 2**20  # for each process; three chunks are in memory at once
DrawFrame = Callable[[int], np.ndarray]  # returns the drawn RGB pixels of a frame, given its index in the chunk


@dataclass(frozen=True)
class _Chunk:
    frames: InMemoryDataset  # all of one size; `file_names` has their video, number and time
    times: list[float]


def predict_videos[Result](
    job: InferenceJob,
    predict_chunk: Callable[[InMemoryDataset], Result],
    write_chunk: Callable[[InMemoryDataset, Result], DrawFrame],
    drawing_directory: Path | None,
) -> list[str]:
    """Predict the frames of the job's videos, and return the names of the unreadable videos.

    All processes call `predict_chunk`. The main process calls `write_chunk` in order, in a worker thread.
    """
    dataset, skipped = job.dataset, {}
    drawing_names = with_distinct_stems(list(dataset.videos))
    for video_index, (name, path) in enumerate(dataset.videos.items()):
        reader = VideoReader(path)
        drawing_path = drawing_directory and (drawing_directory / drawing_names[video_index]).with_suffix(".mp4")
        try:
            for fraction in _predict_video(job, reader, name, predict_chunk, write_chunk, drawing_path):
                if job.advance:
                    job.advance((video_index + fraction) / len(dataset.videos))
        except VideoError as error:
            skipped[name] = str(error)
        if reader.frame_count and reader.warning:
            log.warning(reader.warning)
    if len(skipped) == len(dataset.videos) and not len(dataset):
        raise InputError(next(iter(skipped.values())))
    for message in skipped.values():
        log.warning(f"Skipped: {message}")
    return list(skipped)


def _predict_video[Result](
    job: InferenceJob,
    reader: VideoReader,
    name: str,
    predict_chunk: Callable[[InMemoryDataset], Result],
    write_chunk: Callable[[InMemoryDataset, Result], DrawFrame],
    drawing_path: Path | None,
) -> Iterator[float]:
    """Yield the completed fraction of the video after each chunk."""
    write_frame: WriteFrame | None = None

    def write_result(chunk: _Chunk, result: Result) -> None:
        nonlocal write_frame
        draw_frame = write_chunk(chunk.frames, result)
        if drawing_path:
            width, height = chunk.frames.sizes[0].tolist()
            write_frame = write_frame or writer_stack.enter_context(
                open_video_writer(drawing_path, (width, height), reader.frame_rate, reader.pixel_aspect_ratio)
            )
            for index, time in enumerate(chunk.times):
                write_frame(draw_frame(index), time)

    processes, pending_write = job.hardware.processes, Future[None]()
    pending_write.set_result(None)
    # The threads end before the decoder and the encoder are closed.
    with (
        ExitStack() as writer_stack,
        closing(_iterate_chunks(reader, name, processes.count)) as chunks,
        ThreadPoolExecutor(2, "video") as executor,
    ):
        pending_read = executor.submit(next, chunks, None)
        while chunk := pending_read.result():
            pending_read = executor.submit(next, chunks, None)
            result = predict_chunk(chunk.frames)
            pending_write.result()
            if processes.is_main_process:
                pending_write = executor.submit(write_result, chunk, result)
            yield min(1, chunk.times[-1] / reader.duration) if reader.duration > 0 else 0
        pending_write.result()


def _iterate_chunks(reader: VideoReader, name: str, process_count: int) -> Generator[_Chunk]:
    for (width, height), group in groupby(reader.iterate_frames(), attrgetter("decoded.width", "decoded.height")):
        chunk_size = process_count * max(1, min(MAX_CHUNK_FRAMES, MAX_CHUNK_BYTES // (3 * width * height)))
        converted = (
            (build_frame_name(name, frame.number, frame.milliseconds), frame.time, reader.convert_to_rgb(frame))
            for frame in group
        )
        for batch in batched(converted, chunk_size, strict=False):
            names, times, pixels = map(list, zip(*batch, strict=True))
            sizes, ids = np.tile(pixels[0].shape[1::-1], (len(batch), 1)), list[int | str](range(len(batch)))
            boxes = Annotations.from_columns()
            yield _Chunk(InMemoryDataset(Path(name), [], ids, names, sizes, boxes, [], names, pixels=pixels), times)
