"""Compare `predict` on a video with `predict` on its frames as JPEG files, and measure memory on a longer video.

python video.py RUN IMAGE_DIRECTORY --out DIR [--frames 300] [--size 1280x720] [--long-frames 3000]
"""

import argparse
import itertools
import os
import time
from collections.abc import Sequence
from pathlib import Path

import av
import common
from PIL import Image, ImageOps

import cucssod
from cucssod.data.video import VideoReader

FRAME_RATE, PAN_PIXELS = 30, 60


def write_panning_video(path: Path, image_paths: Sequence[Path], size: tuple[int, int], frame_count: int) -> None:
    """Write H.264 that pans over each image for a second."""
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FRAME_RATE, options={"preset": "veryfast"})
        stream.codec_context.width, stream.codec_context.height = size
        for start, image_path in zip(range(0, frame_count, FRAME_RATE), itertools.cycle(image_paths)):
            image = ImageOps.fit(Image.open(image_path).convert("RGB"), (size[0] + PAN_PIXELS, size[1]))
            for offset in range(min(FRAME_RATE, frame_count - start)):
                left = offset * PAN_PIXELS // FRAME_RATE
                container.mux(stream.encode(av.VideoFrame.from_image(image.crop((left, 0, left + size[0], size[1])))))
        container.mux(stream.encode(None))


def measure_rates(run: Path, data: Path, out: Path, draw: bool) -> tuple[float, float]:
    """Return the images per second of wall time and of CPU time, including the time to load the model."""
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    image_count = cucssod.predict(run, data, out=out, draw=draw, overwrite=True).images
    return image_count / (time.perf_counter() - wall_start), image_count / (time.process_time() - cpu_start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--frames", type=int, default=300)
    parser.add_argument("--size", default="1280x720")
    parser.add_argument("--long-frames", type=int, default=3000, help="0 omits the memory measurement")
    arguments = parser.parse_args()
    width, height = map(int, arguments.size.split("x"))
    run, out, image_paths = arguments.run, arguments.out, sorted(arguments.images.glob("*.jpg"))
    (out / "frames").mkdir(parents=True)
    write_panning_video(video := out / "clip.mp4", image_paths, (width, height), arguments.frames)
    for frame in (reader := VideoReader(str(video))).iterate_frames():
        Image.fromarray(reader.convert_to_rgb(frame)).save(out / "frames" / f"{frame.number:06d}.jpg", quality=90)

    rows = []
    if arguments.long_frames:  # first, because a child process starts with the peak memory of its parent
        os.environ["CUCSSOD_CACHE"] = str(out / "cache")
        write_panning_video(out / "long.mp4", image_paths, (width, height), arguments.long_frames)
        for path, frame_count in ((video, arguments.frames), (out / "long.mp4", arguments.long_frames)):
            commands = (("check", path), ("predict", run, path, "--out", out / f"{path.stem}-predictions"))
            rows.append((frame_count, *(f"{common.cucssod(*command).peak_mb:.0f}" for command in commands)))
        common.print_table(("Frames", "check, peak MB", "predict, peak MB"), rows)

    rows = []
    measure_rates(run, out / "frames" / "000000.jpg", out / "predictions", draw=True)  # warm-up
    for draw in (True, False):
        rates = [measure_rates(run, data, out / "predictions", draw) for data in (out / "frames", video)]
        for clock, directory_rate, video_rate in zip(("wall", "CPU"), *rates, strict=True):
            rows.append(
                (draw, clock, f"{directory_rate:.1f}", f"{video_rate:.1f}", f"{video_rate / directory_rate:.0%}")
            )
    common.print_table(("Drawn", "Clock", "Directory, images/s", "Video, frames/s", "Ratio"), rows)


if __name__ == "__main__":
    main()
