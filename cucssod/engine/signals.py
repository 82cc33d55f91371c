"""Deferral of SIGINT and SIGTERM until the step has finished and the checkpoint is saved."""

import signal
import threading
from types import FrameType
from typing import Any, Self


class StopSignalHandler:
    def __init__(self) -> None:
        self.signal_number = 0
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other thread may handle signals
            self._previous_handlers = {
                number: signal.signal(number, self._record_signal) for number in (signal.SIGINT, signal.SIGTERM)
            }
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def _record_signal(self, number: int, frame: FrameType | None) -> None:
        self.signal_number = number
        signal.signal(signal.SIGINT, self._previous_handlers[signal.SIGINT])  # a second Ctrl-C is not deferred
