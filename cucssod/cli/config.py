"""The options and the terminal output of `config`."""

from typing import Annotated

from typer import Option

import cucssod
from cucssod.cli.console import handle_errors, print_result
from cucssod.cli.options import Assignments, Config, Device, Json, Method, Preset, Task, parse_assignments


def config(
    task: Annotated[Task | None, Option(help="By default that of the method, or detection.")] = None,
    method: Method = None,
    preset: Preset = None,
    config: Config = None,
    assignments: Assignments = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Print every setting as commented TOML. train --config takes the result."""
    with handle_errors():
        settings = parse_assignments(assignments)
        result = cucssod.config(
            task=task, method=method, preset=preset, config=config, settings=settings, device=device
        )
    print_result(result, as_json, lambda settings: print(settings.to_toml(), end=""))
