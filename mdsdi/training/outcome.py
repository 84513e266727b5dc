"""How an attempt at a job ended. The values serve as exit codes."""

from enum import IntEnum


class Outcome(IntEnum):
    DONE = 0
    FAILED = 1
    BUSY = 75
    INTERRUPTED = 130
