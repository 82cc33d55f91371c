"""The papers' COCO protocol: 1, 5 and 10% of train2017's labels, five folds each, evaluated on val2017.

    python coco_protocol.py COCO_DIRECTORY OUT

After an interruption, the same command resumes. For Soft Teacher's own recipe:

    torchrun --nproc-per-node 8 coco_protocol.py COCO_DIRECTORY OUT --config configs/soft-teacher-partial.toml
"""

import argparse
import logging
import statistics
from collections import defaultdict
from pathlib import Path

import cucssod

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("coco", type=Path, help="holds annotations/, train2017/ and val2017/")
parser.add_argument("out", type=Path)
parser.add_argument("--config", type=Path, help="changes to the paper preset")
parser.add_argument("--method")
arguments = parser.parse_args()
logging.basicConfig(level=logging.INFO, format="%(message)s")

train, val = (arguments.coco / "annotations" / f"instances_{name}2017.json" for name in ("train", "val"))
folds = cucssod.split(train, out=arguments.out / "splits", percents=[1, 5, 10], folds=range(1, 6), protocol="stac")
scores = defaultdict(list)
for fold in folds.splits:
    result = cucssod.train(
        fold.labeled,
        fold.unlabeled,
        val=val,
        out=arguments.out / fold.labeled.stem,
        method=arguments.method,
        preset="paper",
        config=arguments.config,
        resume=True,
    )
    scores[fold.percent].append(100 * result.map)

for percent, maps in scores.items():
    print(f"{percent:2}% of the labels: mAP {statistics.mean(maps):.2f} +- {statistics.stdev(maps):.2f}")
