"""Line charts, scaled for a page's SVG: x and y range from 0 to 100."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

MAX_POINTS = 150
Curve = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    lines: dict[str, list[tuple[float, float]]]
    x_ticks: dict[float, str]
    y_ticks: dict[float, str]


def build_line_chart(curves: Mapping[str, Curve], x_max: float = 0, y_max: float = 0) -> Chart:
    """Return a chart whose axes start at 0. An `x_max` or `y_max` of 0 is derived from the data."""
    arrays = {name: _downsample_points(np.array(curve, float).reshape(-1, 2)) for name, curve in curves.items()}
    data_max = np.vstack([[0, 0], *arrays.values()]).max(axis=0)
    limits = np.array([x_max or data_max[0] or 1, y_max or 1.05 * data_max[1] or 1])
    lines = {name: list(map(tuple, (100 * points / limits).round(1).tolist())) for name, points in arrays.items()}
    return Chart(lines, _compute_ticks(limits[0]), _compute_ticks(limits[1]))


def build_log_chart(curves: Mapping[str, Curve], min_exponent: int, max_exponent: int) -> Chart:
    """Return a chart with a logarithmic x axis from 10**min_exponent to 10**max_exponent, and y from 0 to 1."""
    span = max_exponent - min_exponent
    log_curves = {name: [(math.log10(x) - min_exponent, y) for x, y in curve] for name, curve in curves.items()}
    chart = build_line_chart(log_curves, span, 1)
    return replace(chart, x_ticks={100 * n / span: f"{10.0 ** (min_exponent + n):g}" for n in range(span + 1)})


def drop_redundant_points(chart: Chart) -> Chart:
    """Return `chart` without the interior points of horizontal segments. It draws the same lines."""
    lines = {}
    for name, points in chart.lines.items():
        segments = (list(segment) for _, segment in groupby(points, key=lambda point: point[1]))
        lines[name] = [point for segment in segments for point in segment[:1] + segment[1:][-1:]]
    return replace(chart, lines=lines)


def _downsample_points(points: np.ndarray) -> np.ndarray:
    """Average adjacent points down to MAX_POINTS, which also smooths the losses of a long run."""
    if len(points) <= MAX_POINTS:
        return points
    return np.array([chunk.mean(axis=0) for chunk in np.array_split(points, MAX_POINTS)])


def _compute_ticks(axis_max: float) -> dict[float, str]:
    """Return the label at each tick position, in percent, of an axis from 0 to `axis_max`."""
    power = 10 ** math.floor(math.log10(axis_max / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if axis_max / (power * factor) <= 5)
    return {round(100 * n * step / axis_max, 1): f"{n * step:,g}" for n in range(int(axis_max / step + 1e-9) + 1)}
