"""The two tasks."""

from pathlib import Path

from cucssod.inference.model_file import load_detector, load_segmenter, read_metadata
from cucssod.runs.model_lookup import find_model_file
from cucssod.tasks.base import Task
from cucssod.tasks.detection import pseudo_labels as box_labels
from cucssod.tasks.detection import review as box_review
from cucssod.tasks.detection.loaded_model import DetectionPredictor
from cucssod.tasks.detection.training import DetectionTrainingJob
from cucssod.tasks.segmentation import pseudo_labels as mask_labels
from cucssod.tasks.segmentation import review as mask_review
from cucssod.tasks.segmentation.loaded_model import SegmentationPredictor
from cucssod.tasks.segmentation.training import SegmentationTrainingJob

TASKS = {
    "detection": Task(
        training_job_class=DetectionTrainingJob,
        load_model=load_detector,
        create_predictor=DetectionPredictor,
        declare_prediction_outputs=box_labels.declare_prediction_outputs,
        write_predictions=box_labels.write_predictions,
        declare_label_outputs=box_labels.declare_label_outputs,
        write_pseudo_labels=box_labels.write_pseudo_labels,
        read_review_dataset=box_review.read_review_dataset,
        write_review=box_review.write_review,
        label_type="boxes",
        labels_suffix=".json",
    ),
    "segmentation": Task(
        training_job_class=SegmentationTrainingJob,
        load_model=load_segmenter,
        create_predictor=SegmentationPredictor,
        declare_prediction_outputs=mask_labels.declare_prediction_outputs,
        write_predictions=mask_labels.write_predictions,
        declare_label_outputs=mask_labels.declare_label_outputs,
        write_pseudo_labels=mask_labels.write_pseudo_labels,
        read_review_dataset=mask_review.read_review_dataset,
        write_review=mask_review.write_review,
        label_type="masks",
        labels_suffix="",
    ),
}


def read_model_task(run: Path) -> Task:
    """Return the task of a run directory or a model file."""
    return TASKS[read_metadata(find_model_file(run)).task]
