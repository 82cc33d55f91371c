"""The box table and the plot of `uncertainty`."""

import csv
import os
import subprocess
import sys

import numpy as np
import pytest

from cucssod.data.dataset import Annotations, Category, Dataset
from cucssod.report import tables


def test_box_table_round_trips_through_the_csv_module(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "ROWS_PER_CHUNK", 4)
    rng, names = np.random.default_rng(0), ['a,"b".jpg', "line\r\nbreak.jpg", "null],[%b.jpg"]
    classes = [Category(3, "自転車"), Category(7, "x, y")]
    measures = {name: (rng.random(10) ** 20).round(8) for name in tables.MEASURES}
    columns = (rng.integers(3, size=10), rng.integers(2, size=10), rng.uniform(0, 500, (10, 4)).round(2))
    boxes = Annotations.from_columns(*columns, accepted=rng.random(10) < 0.5, **measures).sort_by_image()
    tables.write_box_table(path := tmp_path / "boxes.csv", Dataset(None, classes, [5, "b", 9], names, None, boxes, []))
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["file_name"] for row in rows] == [names[index] for index in boxes.image]
    assert [(int(row["category_id"]), row["class"]) for row in rows] == [classes[label] for label in boxes.label]
    assert [[float(row[key]) for key in ("x", "y", "width", "height")] for row in rows] == boxes.xywh.tolist()
    assert all([float(row[name]) for row in rows] == getattr(boxes, name).tolist() for name in tables.MEASURES)
    assert [row["accepted"] for row in rows] == list(map(str, boxes.accepted))


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "expected"), [("uninstalled_notebook_backend", None), ("svg", "svg")])
def test_plot_ignores_the_matplotlib_environment(backend, expected, tmp_path):
    (tmp_path / "matplotlibrc").write_text("text.usetex: True")
    script = f"""
import os, pathlib
from cucssod.report.plots import Annotations, write_uncertainty_plot
write_uncertainty_plot(pathlib.Path({str(tmp_path)!r}, "plot.png"), Annotations.from_columns(), 0.5, 0.1)
import matplotlib
print(os.environ["MPLBACKEND"], matplotlib.get_backend(auto_select=False))
"""
    environment = os.environ | {"MPLBACKEND": backend, "MATPLOTLIBRC": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.split() == [backend, str(expected)] and (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
