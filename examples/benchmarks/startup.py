"""Time each command on a small input, by CLI and by Python, as a multiple of the time of `import torch`.

python startup.py RUN [--commands predict config] [--repeats 1] [--cpu-time]

RUN is a detector's run. Each measurement is a whole process. `import torch` is measured between the two calls of every
command, and its median is the unit. `import timm` is the lower bound for any command that builds a model.
"""

import argparse
import json
import resource
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import common

from cucssod.data.formats.coco_writer import encode_coco
from cucssod.data.synthetic import draw_dataset

IMAGE_COUNT = 4
TRAIN_OPTIONS = {"preset": "fast", "steps": 1, "size": 64, "settings": {"model.backbone.pretrained": False}}
Call = tuple[list[str], dict[str, Any]]  # positional and keyword arguments


def prepare_calls(run: str, directory: Path) -> dict[str, Call]:
    """Write a dataset and a results file into `directory`, and return the arguments of each command."""
    images, labels, results = directory / "images", directory / "labels.json", directory / "results.json"
    labels.write_bytes(encode_coco(draw_dataset(images, IMAGE_COUNT, seed=0), labels))
    results.write_text(json.dumps([box | {"score": 0.9} for box in json.loads(labels.read_bytes())["annotations"]]))
    image = str(min(images.iterdir()))
    return {
        "config": ([], {}),
        "check": ([str(labels)], {}),
        "split": ([str(labels)], {"out": "splits", "percents": [50]}),
        "evaluate": ([str(results), str(labels)], {}),
        "predict": ([run, image], {"out": "predictions"}),
        "pseudolabel": ([run, image], {"out": "pseudo-labels.json"}),
        "uncertainty": ([run, image], {"out": "review"}),
        "select": ([str(images)], {"out": "selection", "count": 1, "run": run}),
        "train": ([], {"labeled": str(labels), "out": "run", **TRAIN_OPTIONS}),
        "export": ([run], {"out": "model.onnx"}),
    }


def build_cli_arguments(name: str, positional: list[str], options: dict[str, Any]) -> list[str]:
    arguments = ["-m", "cucssod", "eval" if name == "evaluate" else name, *positional]
    for key, value in options.items():
        if key == "settings":
            arguments += [f"--set={setting}={json.dumps(item)}" for setting, item in value.items()]
        else:
            arguments += [f"--percent={percent}" for percent in value] if key == "percents" else [f"--{key}={value}"]
    return arguments


def build_python_arguments(name: str, positional: list[str], options: dict[str, Any]) -> list[str]:
    return ["-c", f"import cucssod; cucssod.{name}(*{positional!r}, **{options!r})"]


def get_children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("--commands", nargs="+", help="The names of Python functions; default all.")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--cpu-time", action="store_true", help="Measure CPU time, for a machine that is not idle.")
    arguments = parser.parse_args()
    samples: dict[str, list[float]] = defaultdict(list)

    def measure_process(key: str, python_arguments: list[str]) -> None:
        cpu_seconds = get_children_cpu_seconds()
        wall_seconds = common.measure_command(sys.executable, *python_arguments).seconds
        samples[key].append(get_children_cpu_seconds() - cpu_seconds if arguments.cpu_time else wall_seconds)

    def measure_call(interface: str, name: str, positional: list[str], options: dict[str, Any]) -> None:
        build_arguments = build_cli_arguments if interface == "CLI" else build_python_arguments
        with tempfile.TemporaryDirectory() as output_directory:
            output = {"out": str(Path(output_directory, options["out"]))} if "out" in options else {}
            measure_process(f"{name} {interface}", build_arguments(name, positional, options | output))

    with tempfile.TemporaryDirectory() as directory:
        calls = prepare_calls(arguments.run, Path(directory))
        names = arguments.commands or list(calls)
        for _ in range(arguments.repeats):
            measure_process("import timm", ["-c", "import timm"])
            measure_process("--help", ["-m", "cucssod", "--help"])
            for name in names:
                measure_call("CLI", name, *calls[name])
                measure_process("import torch", ["-c", "import torch"])
                measure_call("Python", name, *calls[name])

    def format_time(key: str) -> str:
        seconds = statistics.median(samples[key])
        return f"{seconds / statistics.median(samples['import torch']):.2f}x ({seconds:.1f} s)"

    rows = [[key, "", format_time(key)] for key in ("import torch", "import timm")]
    rows += [["--help", format_time("--help"), ""]]
    rows += [[name, format_time(f"{name} CLI"), format_time(f"{name} Python")] for name in names]
    common.print_table(["Command", "CLI", "Python"], rows)


if __name__ == "__main__":
    main()
