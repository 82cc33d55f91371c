"""The primary metric of each task, and the display name of each metric."""

MAIN_METRIC = {"detection": "map", "segmentation": "miou"}
METRIC_NAMES = {"map": "mAP", "miou": "mIoU", "miss_rate": "miss rate"}
