"""Logging of a run's scalars to TensorBoard, which is an optional dependency."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path

from cucssod.errors import InputError


def check_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise InputError("log.tensorboard needs TensorBoard. In the clone, run: pip install '.[tensorboard]'")


@contextmanager
def open_tensorboard_log(log_directory: Path) -> Iterator[Callable[[int, dict[str, float]], None]]:
    """Yield a function that writes the scalars of one step to `log_directory`."""
    from tensorboard.summary import Writer

    with closing(Writer(str(log_directory))) as writer:

        def write_scalars(step: int, values: dict[str, float]) -> None:
            for name, value in values.items():
                writer.add_scalar(name, value, step)

        yield write_scalars
