import numpy as np
import pytest
from sklearn.metrics import accuracy_score, jaccard_score

from cucssod.metrics.iou import IouAccumulator


@pytest.mark.parametrize("seed", range(5))
def test_miou_equals_scikit_learn_on_present_classes(seed):
    """Class 1 never occurs, 4 is only predicted, and 5 is never predicted."""
    rng = np.random.default_rng(seed)
    shapes = rng.integers(5, 30, (7, 2))
    ground_truth = [rng.choice([0, 0, 2, 3, 5, 255], shape).astype(np.uint8) for shape in shapes]
    predictions = [
        np.where((rng.random(mask.shape) < 0.5) & (mask < 5), mask, rng.choice([0, 2, 4], mask.shape)).astype(np.uint8)
        for mask in ground_truth
    ]
    shards = [IouAccumulator(7, 6), IouAccumulator(7, 6)]
    for index, pair in enumerate(zip(ground_truth, predictions, strict=True)):
        shards[index % 2].add_image(index, *pair)
    accumulator = IouAccumulator.merge_shards(shards)

    def flatten_pixels(indices):
        targets, predicted = (
            np.concatenate([masks[index].ravel() for index in indices]) for masks in (ground_truth, predictions)
        )
        return targets[targets != 255], predicted[targets != 255]

    scores = accumulator.compute_scores(list("abcdef"))
    assert scores.miou == pytest.approx(jaccard_score(*flatten_pixels(range(7)), average="macro"))
    assert scores.pixel_accuracy == pytest.approx(accuracy_score(*flatten_pixels(range(7))))
    assert [scores.per_class[name].iou for name in "bef"] == [None, 0, 0]
    resampled = accumulator.compute_mean_ious(np.array([[2, 0, 0, 1, 0, 0, 3]]))
    assert resampled == pytest.approx([jaccard_score(*flatten_pixels([0, 0, 3, 6, 6, 6]), average="macro")])
