"""report.html: a run's summary, curves and errors."""

import base64
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cucssod.metrics.names import MAIN_METRIC
from cucssod.report.charts import build_line_chart
from cucssod.report.page import write_page

PANELS = {  # title: the prefix and the suffix of the metric keys
    "Validation mAP": ("val/", "/map"),
    "Validation mIoU": ("val/", "/miou"),
    "Losses": ("loss/", ""),
    "{} that pass each filter": ("pseudo/", ""),
    "Pseudo-boxes against the ground truth": ("audit/", ""),
}


def write_run_page(
    path: Path,
    summary: Mapping[str, Any],
    metrics: Sequence[Mapping[str, Any]],
    class_names: Sequence[str],
    evaluation: object,
    sample_grid: bytes,
) -> None:
    """Write the report of a run. `sample_grid` is a PNG image of real and generated instances, or empty."""

    def collect_curves(prefix: str, suffix: str) -> dict[str, list[tuple[float, float]]]:
        points = defaultdict(list)
        for record in metrics:
            for key, value in record.items():
                if key.startswith(prefix) and key.endswith(suffix):
                    points[key.removeprefix(prefix).removesuffix(suffix)].append((record["step"], value))
        return points

    unit = "Fraction of pixels" if summary["task"] == "segmentation" else "Pseudo-boxes per image"
    charts = {
        title.format(unit): build_line_chart(lines, summary["steps"])
        for title, affixes in PANELS.items()
        if (lines := collect_curves(*affixes))
    }
    by_class = {
        class_names[int(label)]: (
            build_line_chart({"": points}, summary["steps"]),
            sum(y for _, y in points) / len(points),
        )
        for label, points in collect_curves("class/", "").items()
    }
    context = {"run": summary, "charts": charts, "by_class": by_class, "evaluation": evaluation}
    context |= {"metric": MAIN_METRIC[summary["task"]], "sample_grid": base64.b64encode(sample_grid).decode()}
    write_page(path, "run.html", title=path.resolve().parent.name, **context)
