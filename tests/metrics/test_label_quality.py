from sklearn.metrics import confusion_matrix

from cucssod.data.dataset import Annotations
from cucssod.metrics.label_quality import LabelCounts, match_image_predictions


def test_matching_distinguishes_each_error_type():
    objects = [(0, [0, 0, 10, 10]), (1, [20, 0, 10, 10]), (0, [40, 0, 10, 10]), (0, [0, 50, 50, 50])]
    ground_truth = Annotations.from_columns([0] * 4, *zip(*objects, strict=True), crowd=[False, False, False, True])
    predicted_boxes = [
        (0, [0, 0, 10, 9]),  # correct
        (0, [0, 0, 10, 10]),  # a duplicate with a lower score
        (0, [20, 0, 10, 10]),  # wrong class
        (0, [40, 0, 10, 3]),  # poorly localised
        (1, [80, 0, 10, 10]),  # background
        (0, [5, 55, 10, 10]),  # inside the crowd region
    ]
    predictions = Annotations.from_columns(
        [0] * 6, *zip(*predicted_boxes, strict=True), score=[0.9, 0.8, 0.7, 0.6, 0.5, 0.4]
    )
    counts = match_image_predictions(ground_truth, predictions).count_by_class(2)
    assert counts.tolist() == [[1, 1, 2, 0, 1], [0, 0, 0, 1, 1]]
    pairs = match_image_predictions(ground_truth, predictions).list_confusion_pairs(2)
    assert confusion_matrix(*pairs).tolist() == [[1, 0, 1], [1, 0, 0], [2, 1, 0]]
    total = LabelCounts(*counts.sum(0))
    assert (total.precision, total.recall) == (1 / 5, 1 / 3)
    assert match_image_predictions(ground_truth, predictions[:0]).count_by_class(2)[:, 4].tolist() == [2, 1]
    assert match_image_predictions(ground_truth[:0], predictions).count_by_class(2)[:, 3].tolist() == [5, 1]
