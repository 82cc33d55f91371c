"""Progress displays. If standard error is no terminal, they print a line at intervals."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from cucssod.cli.console import IS_MAIN_PROCESS, escape_text, print_line, stderr
from cucssod.metrics.names import METRIC_NAMES

if TYPE_CHECKING:
    from cucssod.engine.state import Status

SECONDS_BETWEEN_LINES = 15
Rows = dict[str, str]


@contextmanager
def _open_display() -> Iterator[Callable[[float, str, Callable[[], Rows]], None]]:
    last_shown = time.monotonic()
    interval = 0.25 if stderr.is_terminal else SECONDS_BETWEEN_LINES
    live = Live(console=stderr, auto_refresh=False, transient=True, redirect_stdout=False)

    def update_display(fraction: float, headline: str, get_details: Callable[[], Rows]) -> None:
        nonlocal last_shown
        if not IS_MAIN_PROCESS or time.monotonic() - last_shown < interval:
            return
        last_shown, rows = time.monotonic(), {name: text for name, text in get_details().items() if text}
        if not stderr.is_terminal:
            print_line(
                " | ".join([f"{fraction:4.0%} {headline}", *(f"{k}: {v}" for k, v in rows.items())]), console=stderr
            )
            return
        top, table = Table.grid(padding=(0, 1)), Table.grid(padding=(0, 2))
        top.add_row(ProgressBar(1, fraction, width=24), f"{fraction:.0%}", escape_text(headline))
        table.add_column(style="dim", no_wrap=True)
        for name, text in rows.items():
            table.add_row(name, escape_text(text))
        live.start()
        live.update(Group(top, table), refresh=True)

    try:
        yield update_display
    finally:
        live.stop()


def _format_time_left(seconds: float) -> str:
    return f"{timedelta(seconds=round(seconds))} left"


@contextmanager
def show_training_progress() -> Iterator[Callable[[Status], None]]:
    def get_details(status: Status) -> Rows:
        def format_values(prefix: str, digits: int) -> str:
            chosen = {key.removeprefix(prefix): v for key, v in status.latest.items() if key.startswith(prefix)}
            return ", ".join(f"{name} {value:.{digits}f}" for name, value in chosen.items())

        latest = {result["role"]: result[status.metric] for result in status.validations}
        scores = [f"{role} {value:.3f}" for role, value in latest.items()]
        best = [f"best {max(result[status.metric] for result in status.validations):.3f}"] if latest else []
        return {
            "losses": format_values("loss/", 3),
            "pseudo-boxes per image" if status.metric == "map" else "accepted pixels": format_values("pseudo/", 2),
            "against the ground truth": format_values("audit/", 2),
            f"validation {METRIC_NAMES[status.metric]}": ", ".join(scores + best),
        }

    with _open_display() as update_display:
        yield lambda status: update_display(
            status.progress,
            f"{status.stage}, step {status.step}, {_format_time_left(status.seconds_left)}",
            lambda: get_details(status),
        )


@contextmanager
def show_progress(activity: str = "predicting") -> Iterator[Callable[[float], None]]:
    started = time.monotonic()
    with _open_display() as update_display:
        yield lambda fraction: update_display(
            fraction, f"{activity}, {_format_time_left((time.monotonic() - started) * (1 / fraction - 1))}", dict
        )
