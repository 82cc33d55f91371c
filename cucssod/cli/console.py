"""The terminal: results on standard output; progress, warnings and errors on standard error."""

import json
import logging
import os
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import typer
from rich.console import Console

from cucssod.errors import InputError, Interrupted, RunError

IS_MAIN_PROCESS = os.environ.get("RANK", "0") == "0"  # under torchrun, only rank 0 prints
# Markup and emoji codes are off, so that a class named [red] or :cat: stays text.
stdout = Console(markup=False, emoji=False, highlight=False, quiet=not IS_MAIN_PROCESS)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)


def escape_text(text: object) -> str:
    """Escape the control characters in `text`, and those that standard output cannot encode."""
    controls = ("Cc", "Cs", "Zl", "Zp")
    escaped = "".join(ascii(c)[1:-1] if unicodedata.category(c) in controls else c for c in str(text))
    return escaped.encode(stdout.encoding, "backslashreplace").decode(stdout.encoding)


def print_line(text: object, style: str = "", console: Console = stdout) -> None:
    console.print(escape_text(text), style=style, soft_wrap=True)


def print_result[T](result: T, as_json: bool, printer: Callable[[T], None]) -> None:
    if not as_json:
        printer(result)
    elif IS_MAIN_PROCESS:
        print(json.dumps(_to_dict(result), default=str))


def _to_dict(result: Any) -> dict[str, Any]:
    return result.model_dump(mode="json") if hasattr(result, "model_dump") else asdict(result)


class _ConsoleHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno < logging.WARNING:
            print_line(message, console=stderr)
        elif message not in self.warned:
            self.warned.add(message)
            print_line(f"Warning: {message}", "yellow", stderr)


@contextmanager
def handle_errors() -> Iterator[None]:
    """Print log records, and convert known exceptions to a message and an exit status."""
    logger, handler = logging.getLogger("cucssod"), _ConsoleHandler() if IS_MAIN_PROCESS else logging.NullHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    except Interrupted as interruption:
        print_line(interruption, console=stderr)
        raise typer.Exit(128 + interruption.signal_number) from None
    except (InputError, RunError, OSError) as error:
        print_line(f"Error: {error}", "red", stderr)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
    except MemoryError:
        print_line("Error: this machine ran out of memory. Close other programs, or give less data.", "red", stderr)
        raise typer.Exit(1) from None
    finally:
        logger.removeHandler(handler)
