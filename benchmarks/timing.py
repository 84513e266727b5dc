"""Interleaved timing, and peak memory."""

import multiprocessing
import resource
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

import psutil
import torch

from mdsdi.spec.config import Compute
from mdsdi.training import hardware
from mdsdi.util.machine import release_memory

Result = dict[str, Any]
Work = Callable[[], object]


@contextmanager
def peak_above_start() -> Iterator[list[float]]:
    """Yield a list whose one item becomes the most resident memory that the block added, in GB."""
    process = psutil.Process()
    over = threading.Event()
    start = process.memory_info().rss
    peak = [0.0]

    def sample() -> None:
        while not over.wait(0.01):
            peak[0] = max(peak[0], (process.memory_info().rss - start) / 1e9)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield peak
    finally:
        over.set()
        sampler.join()


def process_peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def summary(values: list[float]) -> Result:
    return {"median": round(statistics.median(values), 4), "min": round(min(values), 4), "max": round(max(values), 4)}


def compare(
    make_baseline: Callable[[], Work], make_ours: Callable[[], Work], rounds: int, warm_up: bool = True
) -> Result:
    """Time the two in turn, swapping who goes first. The speed-up is taken within each round.

    Memory is each one's peak over building it and running it once, which also warms it up.
    """
    works = {}
    peaks = {}
    for name, make in (("baseline", make_baseline), ("ours", make_ours)):
        release_memory()
        with peak_above_start() as peak:
            works[name] = make()
            if warm_up:
                works[name]()
        peaks[name] = round(peak[0], 3) if warm_up else None
    times: dict[str, list[float]] = {name: [] for name in works}
    for turn in range(rounds):
        for name in list(works)[:: -1 if turn % 2 else 1]:
            times[name].append(seconds(works[name]))
    return {
        "rounds": rounds,
        "speedup": summary([slow / fast for slow, fast in zip(times["baseline"], times["ours"], strict=True)]),
        **{name: {"seconds": summary(times[name]), "peak_gb": peaks[name]} for name in works},
    }


_built: list[Work] = []


def _build(make: Callable[[], Work], threads: int) -> float:
    torch.set_num_threads(threads)
    hardware.set_precision("float32", Compute(cudnn_tf32=True))
    with peak_above_start() as peak:
        _built.append(make())
        _built[0]()
    return round(peak[0], 3)


def _run_built() -> None:
    _built[0]()


def compare_apart(make_baseline: Callable[[], Work], make_ours: Callable[[], Work], rounds: int) -> Result:
    """As `compare`, with each in a process of its own, since the allocator's settings are a whole process's."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as first, ProcessPoolExecutor(1, context) as second:
        builds = [
            pool.submit(_build, make, torch.get_num_threads())
            for pool, make in ((first, make_baseline), (second, make_ours))
        ]
        peaks = [build.result() for build in builds]
        result = compare(
            lambda: lambda: first.submit(_run_built).result(),
            lambda: lambda: second.submit(_run_built).result(),
            rounds,
            warm_up=False,
        )
    result["baseline"]["peak_gb"], result["ours"]["peak_gb"] = peaks
    return result


def measured(case: Callable[[], Result], threads: int, device: str) -> Result:
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    hardware.set_precision("float32", Compute(cudnn_tf32=True))  # as plain PyTorch
    result = case()
    return result | {"threads": torch.get_num_threads(), **hardware.environment(torch.device(device))}
