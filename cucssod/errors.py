"""Exceptions that the CLI reports as a message, without a traceback."""


class InputError(ValueError):
    """The input or usage is invalid. The message names the file or option, the cause and the fix."""


class RunError(RuntimeError):
    """A run failed after it started."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, and its state is saved."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.signal_number = signal_number
