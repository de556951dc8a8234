"""Defers Ctrl-C (SIGINT) and SIGTERM to the end of a step, so that a preempted run saves a checkpoint."""

import signal
import threading
from typing import Any, Self


class DeferredSignals:
    """A context in which SIGINT and SIGTERM are recorded instead of handled. A second SIGINT raises immediately.

    Python allows signal handlers only in the main thread. In other threads, this context does nothing.
    """

    def __init__(self) -> None:
        self._received_signals: list[int] = []
        self._original_handlers: dict[int, Any] = {}

    @property
    def signal_number(self) -> int:
        """The first signal received, or 0 if there was none."""
        return self._received_signals[0] if self._received_signals else 0

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                self._original_handlers[signal_number] = signal.signal(signal_number, self._record_signal)
        return self

    def __exit__(self, *_exception_info: object) -> None:
        for signal_number, handler in self._original_handlers.items():
            signal.signal(signal_number, handler)

    def _record_signal(self, signal_number: int, _frame: object) -> None:
        if signal_number == signal.SIGINT and signal_number in self._received_signals:
            raise KeyboardInterrupt
        self._received_signals.append(signal_number)
