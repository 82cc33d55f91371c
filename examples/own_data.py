"""Train on your own dataset: python own_data.py LABELS.json IMAGE_DIRECTORY"""

import sys

import cucssod

labels, images = sys.argv[1:]
run = cucssod.train(labels, images, out="runs/mine", resume=True)
labeled = cucssod.pseudolabel(run.run, images, out="runs/mine-labels.json")
print(f"{labeled.accepted} boxes on {labeled.images} images are in {labeled.out}")
