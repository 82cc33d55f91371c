import pytest

import cucssod
from tests.helpers import LOW_THRESHOLD_SETTINGS, SMALL_BATCH, TINY


@pytest.fixture
def train(shapes, tmp_path):
    def train(name="run", labeled=shapes.labeled, unlabeled=shapes.pool, settings=(), **options):
        settings = LOW_THRESHOLD_SETTINGS | SMALL_BATCH | {"validation.times": 1} | dict(settings)
        options = TINY | {"steps": 10} | options
        return cucssod.train(labeled, unlabeled, out=tmp_path / name, settings=settings, **options)

    return train
