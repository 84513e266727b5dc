"""Progress on standard error, as bars in a terminal or lines in a log, and lengths of time in words."""

import sys
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Self, TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

T = TypeVar("T")
SECONDS_BETWEEN_LINES = 15
SECONDS_BETWEEN_FRAMES = 0.1


class Bars:
    """Any number of named bars."""

    def __init__(self) -> None:
        self._live = sys.stderr.isatty()
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            speed_estimate_period=3600,
        )
        self._tasks: dict[str, TaskID] = {}
        self._shown = time.monotonic()

    def __enter__(self) -> Self:
        if self._live:
            self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._progress.stop()

    def show(self, name: str, done: float, total: int | None) -> None:
        if name not in self._tasks:
            self._tasks[name] = self._progress.add_task(name, total=total, completed=int(done))
        self._progress.update(self._tasks[name], completed=done, total=total)
        if time.monotonic() - self._shown < (SECONDS_BETWEEN_FRAMES if self._live else SECONDS_BETWEEN_LINES):
            return
        self._shown = time.monotonic()
        if self._live:
            self._progress.refresh()
            return
        for task in self._progress.tasks:
            whole = f"/{task.total:,.0f}" if task.total else ""
            left = f", ETA {timedelta(seconds=task.time_remaining)}" if task.time_remaining else ""
            self.say(f"  {task.description}: {task.completed:,.0f}{whole}{left}")

    def close(self, name: str) -> None:
        if name in self._tasks:
            self._progress.remove_task(self._tasks.pop(name))

    def say(self, message: str) -> None:
        print(message, file=sys.stderr, flush=True)


def track(items: Iterable[T], name: str, total: int | None = None) -> Iterator[T]:
    with Bars() as bars:
        for done, item in enumerate(items):
            bars.show(name, done, total)
            yield item


def duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            decimals = 1 if seconds < 10 * length else 0
            return f"{seconds / length:,.{decimals}f} {unit}"
    return f"{seconds:.0f} seconds"
