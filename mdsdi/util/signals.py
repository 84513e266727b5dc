"""Turning a request to stop into a checkpoint."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from mdsdi.errors import INTERRUPTED_EXIT_CODE

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]
KILLED = -9  # the exit code after SIGKILL, which Windows does not name
CONTROL_C_EXIT = 0xC000013A  # Windows' exit code after Ctrl-C


class Interrupted(KeyboardInterrupt):
    """A signal stopped the work at a point from which it resumes."""


def was_stopped(exit_code: int) -> bool:
    """Whether a process with this exit code ended on a request to stop, with or without a checkpoint."""
    return exit_code in (INTERRUPTED_EXIT_CODE, CONTROL_C_EXIT) or -exit_code in STOP_SIGNALS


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
