import shutil
import threading
from collections import Counter
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch

from cucssod.data.locate import locate_images
from cucssod.data.read import read_labeled, read_unlabeled
from cucssod.loading.loader import DataSource, TrainingBatches
from cucssod.loading.sampling import Sampler
from cucssod.loading.settings import ViewSettings
from cucssod.loading.transforms import Augmenter


def build_loader(dataset, count, rank=0, world_size=1):
    sources = {"images": DataSource(dataset, count, {"strong": Augmenter.make_strong_view})}
    return TrainingBatches(sources, ViewSettings(size=64), torch.device("cpu"), (0, 0), rank, world_size)


@pytest.fixture
def dataset(shapes):
    return locate_images(read_labeled(shapes.labeled))


def test_resumed_loader_gives_the_batches_of_an_uninterrupted_run(dataset):
    uninterrupted = list(islice(build_loader(dataset, 3).iter_from_step(0), 20))[17]
    resumed = next(build_loader(dataset, 3).iter_from_step(17))
    assert all(map(torch.equal, uninterrupted["strong"].images, resumed["strong"].images, strict=True))


def test_every_image_is_used_equally_and_ranks_do_not_overlap(dataset):
    ranks = [build_loader(dataset, 4, rank, world_size=2) for rank in range(2)]
    sample_counts = Counter(
        index for step in range(30) for rank in ranks for index in rank.get_image_indices(step)["images"]
    )
    assert sample_counts == dict.fromkeys(range(40), 3)


def test_batch_can_be_larger_than_the_dataset(dataset):
    assert build_loader(dataset.select_subset(np.arange(40) == 0), 4).get_image_indices(5) == {"images": [0, 0, 0, 0]}


def test_tall_and_wide_images_go_into_different_steps(dataset):
    mixed = build_loader(replace(dataset, sizes=np.array([[60, 40], [40, 60]] * 20)), 4)
    assert all(len({index % 2 for index in mixed.get_image_indices(step)["images"]}) == 1 for step in range(10))


def test_truncated_image_is_logged_once_and_skipped(shapes, tmp_path, caplog):
    shutil.copytree(shapes.pool, tmp_path / "pool")
    truncated_path = tmp_path / "pool" / "0003.jpg"
    truncated_path.write_bytes(truncated_path.read_bytes()[:900])
    batches = list(islice(build_loader(locate_images(read_unlabeled(tmp_path / "pool")), 12).iter_from_step(0), 6))
    assert [len(batch["strong"]) for batch in batches] == [12] * 6
    assert caplog.text.count("0003.jpg") == 1


def test_images_are_sampled_outside_the_decoding_threads(shapes, monkeypatch):
    """A sampler caches one epoch's order, so threads at different steps would race on it."""
    threads, sample_chunk = set(), Sampler.sample_chunk
    monkeypatch.setattr(
        Sampler, "sample_chunk", lambda *args: threads.add(threading.current_thread()) or sample_chunk(*args)
    )
    source = DataSource(locate_images(read_labeled(shapes.labeled)), 2, {"view": Augmenter.make_labeled_view})
    next(TrainingBatches({"labeled": source}, ViewSettings(size=64), torch.device("cpu"), (0,)).iter_from_step(0))
    assert threads == {threading.current_thread()}
