import numpy as np
import pytest

from cucssod.data.read import read_labeled
from cucssod.data.splits import select_labeled_subset
from tests.helpers import create_random_coco, write_json

TRAIN_2017 = range(118_287)  # the published protocols use only the number of images


@pytest.mark.parametrize(
    ("percent", "counts"),
    [
        (1, [1174, 1175, 1174, 1174, 1175]),
        (2, [2329, 2346, 2342, 2337, 2343]),
        (5, [5764, 5772, 5756, 5766, 5762]),
        (10, [11285, 11261, 11234, 11262, 11235]),
    ],
)
def test_stac_gives_the_published_counts(percent, counts):
    assert [select_labeled_subset(TRAIN_2017, percent, fold, "stac").sum() for fold in range(1, 6)] == counts


@pytest.mark.parametrize(
    ("protocol", "first_indices", "count"),
    [
        ("stac", [98539, 77708, 5192, 98047, 50057], 1174),
        ("soft-teacher", [105285, 107335, 49358, 65744, 101669], 1182),
    ],
)
def test_fold_one_starts_with_the_published_images(protocol, first_indices, count):
    assert np.flatnonzero(select_labeled_subset(TRAIN_2017, 0.0043, 1, protocol)).tolist() == sorted(first_indices)
    assert select_labeled_subset(TRAIN_2017, 1, 1, protocol).sum() == count


@pytest.mark.parametrize("fold", range(1, 6))
def test_cover_gives_the_nearest_count_nested_and_with_every_class(fold, tmp_path):
    coco = create_random_coco(fold, images=150)
    for category_id in range(100, 104):  # four classes with one box each
        coco["categories"].append({"id": category_id, "name": f"rare {category_id}"})
        coco["annotations"][category_id].update(category_id=category_id, iscrowd=0)
    dataset = read_labeled(write_json(tmp_path / "data.json", coco))
    masks = [select_labeled_subset(dataset, percent, fold, "cover") for percent in (0.1, 1, 5, 10, 100)]
    assert [mask.sum() for mask in masks] == [1, 2, 8, 15, 150]
    assert (np.diff(np.array(masks, int), axis=0) >= 0).all()
    assert len(set(dataset.select_subset(masks[2]).boxes.label)) == 7
    assert (masks[3] != select_labeled_subset(dataset, 10, fold + 1, "cover")).any()
