"""The peer's half of yolo.py. It runs in an environment that has Ultralytics.

    python ultralytics_side.py WEIGHTS DATA.yaml IMAGES OUTPUT_DIRECTORY OPTIONS_JSON

It writes YOLO text predictions for IMAGES to OUTPUT_DIRECTORY/predictions/labels, and prints the training time.
"""

import json
import sys
import time

from ultralytics import YOLO, settings


def main() -> None:
    weights, data, images, output_directory, options = sys.argv[1:]
    settings.update({"sync": False})  # no usage statistics
    output = {"project": output_directory, "exist_ok": True}
    model, start_time = YOLO(weights), time.perf_counter()
    model.train(
        data=data, name="training", **{"val": False, "plots": False, "cache": True} | json.loads(options), **output
    )
    seconds = time.perf_counter() - start_time
    model = YOLO(model.trainer.last)
    for _ in model.predict(
        images, conf=0.001, save_txt=True, save_conf=True, stream=True, name="predictions", **output
    ):
        pass
    print(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    main()
