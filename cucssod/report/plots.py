"""Scatter plots of uncertainty over score. Using Figure directly avoids pyplot's global state and display."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from cucssod.data.dataset import Annotations
from cucssod.files import open_atomic

MAX_POINTS = 20_000


def import_matplotlib() -> None:
    """Import matplotlib, whatever MPLBACKEND is.

    The import fails if that backend is not installed, as in a process that a notebook starts in another environment.
    """
    backend = None if "matplotlib" in sys.modules else os.environ.pop("MPLBACKEND", None)
    try:
        import matplotlib
    finally:
        if backend is not None:
            os.environ["MPLBACKEND"] = backend
    if backend:
        with suppress(ValueError):  # a valid backend still applies to the caller's own plots
            matplotlib.rcParams["backend"] = backend


def write_uncertainty_plot(path: Path, boxes: Annotations, min_score: float, max_uncertainty: float) -> None:
    import_matplotlib()
    from matplotlib import figure, style

    # A user's matplotlibrc may need LaTeX or a missing font.
    with style.context("default"), open_atomic(path) as file:
        _plot_uncertainty(plot := figure.Figure((10, 4.2), layout="constrained"), boxes, min_score, max_uncertainty)
        plot.savefig(file, format="png", dpi=120)


def _plot_uncertainty(figure: Any, boxes: Annotations, min_score: float, max_uncertainty: float) -> None:
    sample = boxes[:: len(boxes) // MAX_POINTS + 1]
    panels = {"Class uncertainty (CUC)": sample.uncertainty, "Box uncertainty (jitter)": sample.box_uncertainty}
    for axes, (title, values) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for name, mask, color in (("accepted", sample.accepted, "#0072b2"), ("rejected", ~sample.accepted, "#e69f00")):
            axes.scatter(sample.score[mask], values[mask], s=8, color=color, alpha=0.5, linewidths=0, label=name)
        axes.axvline(min_score, color="grey", linestyle="--", linewidth=1, label="lowest threshold")
        axes.set(xlabel="Score", ylabel=title)
    if max_uncertainty < 1:
        figure.axes[0].axhline(max_uncertainty, color="grey", linestyle="--", linewidth=1)
    figure.axes[1].legend(markerscale=2, loc="upper right")
    figure.suptitle(f"{len(sample):,} of {len(boxes):,} boxes" if len(sample) < len(boxes) else f"{len(boxes):,} boxes")
