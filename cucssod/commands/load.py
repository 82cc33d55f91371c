"""The `load` function, which returns a trained model for use in Python."""

from pathlib import Path

from cucssod.files import PathLike
from cucssod.tasks.builtin import read_model_task
from cucssod.tasks.detection.loaded_model import DetectionPredictor
from cucssod.tasks.segmentation.loaded_model import SegmentationPredictor


def load(run: PathLike, *, device: str = "auto", precision: str = "auto") -> DetectionPredictor | SegmentationPredictor:
    """Return the model of a run directory or a model file, as a callable that takes an image or a batch."""
    return read_model_task(Path(run)).create_predictor(Path(run), device, precision)
