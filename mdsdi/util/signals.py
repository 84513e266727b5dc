"""Turning a request to stop into a checkpoint."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


class Interrupted(KeyboardInterrupt):
    """A signal stopped the work at a point from which it resumes."""


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Within the block a stop signal only sets the event, so the work can stop where it chooses."""
    requested = threading.Event()
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, lambda *_: requested.set()) for number in STOP_SIGNALS if in_main_thread}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
