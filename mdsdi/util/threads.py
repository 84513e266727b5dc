"""Work that is done ahead, on threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def prefetched(tasks: Iterable[Callable[[], T]], threads: int) -> Iterator[T]:
    """The tasks' results in order, computed ahead on threads. Pillow and torch release the GIL."""
    if not threads:
        yield from (task() for task in tasks)
        return
    pool = ThreadPoolExecutor(threads)
    running: deque[Future[T]] = deque()
    try:
        for task in tasks:
            running.append(pool.submit(task))
            if len(running) > threads:
                yield running.popleft().result()
        yield from (future.result() for future in running)
    finally:
        pool.shutdown(cancel_futures=True)
