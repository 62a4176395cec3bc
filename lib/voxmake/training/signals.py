"""The conditions that interrupt training: a signal, a deadline, or the exit of the parent process."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class StopCondition:
    """Tells the trainer when to save a checkpoint and return.

    Args:
        deadline: a Unix time.
        stop_with_parent: also stop once the parent process has exited. Ranks outlive a launcher that is
            killed, and would otherwise keep the run's lock.
    """

    def __init__(self, deadline: float | None = None, stop_with_parent: bool = False) -> None:
        self.deadline = deadline or math.inf
        self.has_received_signal = False
        self._parent_pid = os.getppid() if stop_with_parent else None

    def should_stop(self) -> bool:
        is_orphaned = self._parent_pid is not None and self._parent_pid != os.getppid()
        return self.has_received_signal or time.time() >= self.deadline or is_orphaned

    def catch_signals(self) -> AbstractContextManager[None]:
        """Within the block, SIGTERM and SIGINT only make `should_stop` true. A scheduler sends several."""
        return handle_signals(STOP_SIGNALS, self._record_signal)

    def _record_signal(self, _signal_number: int, _frame: object) -> None:
        self.has_received_signal = True


@contextmanager
def handle_signals(signal_numbers: Iterable[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    """Install `handler` within the block. Outside the main thread, where Python forbids that, do nothing."""
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        previous_handlers = {number: signal.signal(number, handler) for number in signal_numbers}
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)
