"""The mAP and training time of a YOLO that is fine-tuned on the labelled images, beside cucssod's.

    python yolo.py DATA --ultralytics PYTHON --weights yolo11n.pt --out DIR [--yolo KEY=VALUE]... [--cucssod OPTIONS]...

DATA holds labeled-5.json, unlabeled-5.json and val.json. `cucssod eval` scores both sides, and neither sees val.json in
training. Finished runs are not repeated.
"""

import argparse
import json
import shlex
from pathlib import Path

from common import cucssod, measure_command, print_table

from cucssod.data.locate import locate_images
from cucssod.data.read import read_labeled
from cucssod.data.write import write_labels
from cucssod.settings import parse_assignment


def measure_yolo(arguments: argparse.Namespace, directory: Path) -> dict[str, float]:
    if not (result_path := directory / "result.json").exists():
        for name in ("labeled-5", "val"):
            write_labels("yolo", locate_images(read_labeled(arguments.data / f"{name}.json")), directory / name, {})
        options = json.dumps(dict(map(parse_assignment, arguments.yolo)))
        paths = (arguments.weights, directory / "labeled-5" / "data.yaml", directory / "val" / "images", directory)
        side_script = Path(__file__).with_name("ultralytics_side.py")
        timing = measure_command(arguments.ultralytics, side_script, *paths, options).result
        scores = cucssod("eval", directory / "predictions" / "labels", arguments.data / "val.json").result
        result_path.write_text(json.dumps(timing | scores))
    return json.loads(result_path.read_text())


def measure_cucssod(data: Path, options: str, run: Path) -> dict[str, float]:
    sources = ["--labeled", data / "labeled-5.json", "--unlabeled", data / "unlabeled-5.json", "--val", "none"]
    summary = cucssod("train", *sources, "--out", run, "--resume", *shlex.split(options)).result
    return summary | cucssod("eval", run, data / "val.json").result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--ultralytics", required=True, help="the Python of an environment that has Ultralytics")
    parser.add_argument("--weights", required=True, help="any detection weights that Ultralytics loads")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--yolo", action="append", default=[], help="an argument of its train(), such as epochs=200")
    parser.add_argument("--cucssod", action="append", default=[], help="the options of one run, such as '--minutes 5'")
    arguments = parser.parse_args()
    directory = arguments.out.absolute()
    results = {" ".join([Path(arguments.weights).name, *arguments.yolo]): measure_yolo(arguments, directory / "yolo")}
    for index, options in enumerate(arguments.cucssod):
        results[f"cucssod {options}"] = measure_cucssod(arguments.data, options, directory / f"cucssod-{index}")
    rows = [[name, f"{100 * result['map']:.1f}", f"{result['seconds']:.0f}"] for name, result in results.items()]
    print_table(["Model", "mAP", "Seconds"], rows)


if __name__ == "__main__":
    main()
