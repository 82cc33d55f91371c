"""Check a GPU in under eight minutes: the accelerator tests, step profiles, a stock baseline and brief training.

    python gpu.py LABELED.json UNLABELED [--val VAL.json] [--masks LABELED UNLABELED VAL]

The paper preset's step is compared with the same method on torchvision's Faster R-CNN. Both get cucssod's loader and
start from random weights. --val and --masks also train the gpu preset, which needs its pretrained weights.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from itertools import islice, pairwise
from pathlib import Path

import timm
import torch
from common import print_table
from safetensors.torch import save_file
from stock_soft_teacher import StockSoftTeacher
from torch.autograd import DeviceType

import cucssod
from cucssod.data.locate import locate_images
from cucssod.data.read import read_labeled, read_unlabeled
from cucssod.engine.state import Status
from cucssod.loading.loader import DataSource, TrainingBatches
from cucssod.loading.transforms import Augmenter

REPOSITORY = Path(__file__).parents[2]
TEST_TIMEOUT_SECONDS = 150
MAX_PRESET_STEPS = 60  # that are measured per stage of the gpu preset
PROFILE_HEADER = ["Step", "Wall ms", "Kernel ms", "Kernel time / wall", "Launches", "Host waits", "Peak GPU MB"]


class StepProfiler:
    """Warms up for half of `step_count` steps and times the others. On CUDA, it then profiles a few more."""

    def __init__(self, step_count: int, device: torch.device) -> None:
        self.step_count, self.profiled_count = step_count, 5 if device.type == "cuda" else 0
        self.timestamps: list[float] = []
        self.wall_ms, self.cuda_columns = 0.0, ["-"] * 5

    def record_step(self) -> None:
        self.timestamps.append(time.perf_counter())
        step = len(self.timestamps)
        if step == self.step_count:
            intervals = pairwise(self.timestamps[self.step_count // 2 - 1 :])
            self.wall_ms = 1000 * statistics.median(end - start for start, end in intervals)
        if not self.profiled_count:
            return
        if step == 1:
            torch.cuda.reset_peak_memory_stats()
        elif step == self.step_count:
            torch.cuda.synchronize()
            self.profile = torch.profiler.profile()
            self.profile.start()
        elif step == self.step_count + self.profiled_count:
            torch.cuda.synchronize()
            self.profile.stop()
            self.cuda_columns = self._summarize_profile()

    def _summarize_profile(self) -> list[str]:
        events = [event for event in self.profile.events() if not event.is_user_annotation]
        durations = [event.time_range.elapsed_us() for event in events if event.device_type == DeviceType.CUDA]
        wait_count = sum(event.name == "cudaStreamSynchronize" for event in events)
        kernel_ms = sum(durations) / 1000 / self.profiled_count
        counts = (f"{count / self.profiled_count:.1f}" for count in (len(durations), wait_count))
        peak_mb = torch.cuda.max_memory_allocated() / 1e6
        return [f"{kernel_ms:.1f}", f"{kernel_ms / self.wall_ms:.0%}", *counts, f"{peak_mb:.0f}"]


def print_profiles(profilers: dict[str, StepProfiler]) -> None:
    """Print a row for each profiler whose stage had enough steps."""
    rows = [[name, f"{one.wall_ms:.1f}", *one.cuda_columns] for name, one in profilers.items() if one.wall_ms]
    print_table(PROFILE_HEADER, rows)


def run_accelerator_tests() -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "tests/test_accelerators.py"]
    try:
        return subprocess.run(command, cwd=REPOSITORY, timeout=TEST_TIMEOUT_SECONDS, check=False).returncode == 0
    except subprocess.TimeoutExpired as error:
        print(error)
        return False


def compare_paper_steps(arguments: argparse.Namespace, directory: Path) -> None:
    device = torch.device(arguments.device)
    settings = {"optimizer.rate": 1e-9} | ({"views.size": arguments.size} if arguments.size else {})
    save_file(timm.create_model("resnet50").state_dict(), weights := directory / "random.safetensors")
    profilers, baseline = {}, StepProfiler(arguments.steps, device)
    step_count = arguments.steps + baseline.profiled_count
    options = {"preset": "paper", "settings": settings, "steps": step_count, "device": arguments.device}
    for method in ("soft-teacher", "soft-teacher-cuc"):
        profilers[method] = profiler = StepProfiler(arguments.steps, device)
        cucssod.train(
            arguments.labeled, arguments.unlabeled, out=directory / method, method=method, weights=weights,
            watch=lambda status, profiler=profiler: profiler.record_step(), **options,
        )  # fmt: skip

    labeled, pool = locate_images(read_labeled(arguments.labeled)), locate_images(read_unlabeled(arguments.unlabeled))
    streams = {
        "labeled": DataSource(labeled, 1, {"labeled": Augmenter.make_labeled_view}),
        "unlabeled": DataSource(pool, 4, {"weak": Augmenter.make_weak_view, "strong": Augmenter.make_strong_view}),
    }
    views, stock = (
        cucssod.config(preset="paper", settings=settings).views,
        StockSoftTeacher(len(labeled.classes), device),
    )
    for batch in islice(TrainingBatches(streams, views, device, (0, 1)).iter_from_step(0), step_count):
        stock.step(batch)
        baseline.record_step()
    print_profiles(profilers | {"Soft Teacher on torchvision": baseline})
    speeds = [[name, f"{baseline.wall_ms / profiler.wall_ms:.1f}x"] for name, profiler in profilers.items()]
    print_table(["Step", "Speed relative to torchvision"], speeds)


def train_gpu_preset(arguments: argparse.Namespace, paths: list[Path], directory: Path, settings: dict) -> None:
    """Train on the labelled, unlabelled and validation `paths`. Print each stage's profile and the validation score."""
    step_count, device = min(arguments.steps, MAX_PRESET_STEPS), torch.device(arguments.device)
    profilers: dict[str, StepProfiler] = defaultdict(lambda: StepProfiler(step_count, device))
    statuses: dict[int, Status] = {}

    def record_status(status: Status) -> None:
        if status.step not in statuses:  # a label stage repeats the step
            profilers[f"{directory.name}, {status.stage}"].record_step()
        statuses[status.step] = status

    start_time = time.perf_counter()
    cucssod.train(
        *paths[:2], val=paths[2], out=directory, preset="gpu", minutes=arguments.minutes, size=arguments.size,
        settings=settings, device=arguments.device, watch=record_status,
    )  # fmt: skip
    seconds, status = time.perf_counter() - start_time, statuses[max(statuses)]
    print_profiles(profilers)
    score = max(validation[status.metric] for validation in status.validations)
    row = [directory.name, status.step, f"{seconds:.0f} of {60 * arguments.minutes:.0f}", f"{score:.3f}"]
    print_table(["Training", "Steps", "Seconds", f"Best {status.metric}"], [row])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("labeled", type=Path)
    parser.add_argument("unlabeled", type=Path)
    parser.add_argument("--val", type=Path, help="validation boxes, with which a detector is trained")
    parser.add_argument("--masks", type=Path, nargs=3, help="the three datasets on which a segmenter is trained")
    parser.add_argument("--minutes", type=float, default=1.5, help="of each training run")
    parser.add_argument("--steps", type=int, default=200, help="per step profile; the first half warms up")
    parser.add_argument("--device", default="cuda", help="with cpu, the accelerator tests are skipped")
    parser.add_argument("--size", type=int, help="by default each preset's")
    arguments = parser.parse_args()
    have_tests_passed = arguments.device == "cpu" or run_accelerator_tests()
    with tempfile.TemporaryDirectory() as directory:
        compare_paper_steps(arguments, Path(directory))
        if arguments.val:
            # A run this short would otherwise have neither the encoder nor a round.
            settings = {
                "model.encoder.enabled": True,
                "rounds.count": 1,
                "rounds.after_steps": 0,
                "teacher.burn_in": 0.4,
            }
            paths = [arguments.labeled, arguments.unlabeled, arguments.val]
            train_gpu_preset(arguments, paths, Path(directory, "boxes"), settings)
        if arguments.masks:
            train_gpu_preset(arguments, arguments.masks, Path(directory, "masks"), {})
    if not have_tests_passed:
        raise SystemExit("The accelerator tests failed. Their output is above.")


if __name__ == "__main__":
    main()
