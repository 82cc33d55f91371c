"""The maximum number of detections per image."""

import math

COCO_MAX_DETECTIONS = 100


def compute_detection_limit(object_count: int) -> int:
    """Return COCO's limit, or a multiple of it with a 50% margin for false positives if `object_count` exceeds it."""
    return (
        COCO_MAX_DETECTIONS
        if object_count <= COCO_MAX_DETECTIONS
        else COCO_MAX_DETECTIONS * math.ceil(1.5 * object_count / COCO_MAX_DETECTIONS)
    )
