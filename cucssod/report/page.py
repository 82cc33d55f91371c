"""Rendering of self-contained HTML pages. The templates escape all text."""

from pathlib import Path
from typing import Any

import jinja2

from cucssod.files import open_atomic
from cucssod.metrics.names import METRIC_NAMES


def write_page(path: Path, template: str, **context: Any) -> None:
    loader = jinja2.PackageLoader("cucssod.report")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["score"] = lambda value: "\N{EN DASH}" if value is None else f"{value:.3f}"
    environment.filters["count"] = "{:,}".format
    environment.filters["metric"] = METRIC_NAMES.get
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    # Unlike `include`, this does not parse a script or a style sheet as a template.
    environment.globals["read_asset"] = lambda name: loader.get_source(environment, name)[0]
    with open_atomic(path) as file:
        file.writelines(part.encode(errors="replace") for part in environment.get_template(template).generate(context))
