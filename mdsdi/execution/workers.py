"""Processes that train one job after another, so that a short run does not pay for a process of its own."""

import gc
import multiprocessing
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing.connection import Connection
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any, TypeVar

from mdsdi.execution.launch import become_child, carry_out
from mdsdi.spec.config import Compute
from mdsdi.training.job import Job, Outcome

T = TypeVar("T")
PRELOAD = "mdsdi.execution.preload"


def warm_context(compute: Compute) -> BaseContext:
    """How workers are started. Linux's fork server imports the training stack once, for all of them.

    Windows cannot fork, and macOS aborts a forked process that asks its system libraries, or Metal, for anything.
    """
    if sys.platform != "linux" or not hasattr(os, "fork") or compute.device == "mps":
        return multiprocessing.get_context("spawn")
    from multiprocessing import forkserver

    forkserver.set_forkserver_preload([PRELOAD])
    forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


@contextmanager
def main_hidden() -> Iterator[None]:
    """A process started within the block does not run the caller's script again, which may not guard its top level."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def with_environment(environment: dict[str, str], body: Callable[..., T], *arguments: object) -> T:
    """Call `body` with its starter's present variables. The fork server has those of the moment when it began."""
    os.environ.update(environment)
    return body(*arguments)


def start_process(compute: Compute, body: Callable[..., None], *arguments: object) -> BaseProcess:
    context: Any = warm_context(compute)
    process: BaseProcess = context.Process(target=with_environment, args=(dict(os.environ), body, *arguments))
    with main_hidden():
        process.start()
    return process


def in_own_process(compute: Compute, work: Callable[[], T]) -> T:
    """The result of `work`, from a process that ends with it, and so frees all its memory."""
    with ProcessPoolExecutor(1, warm_context(compute)) as pool:
        with main_hidden():
            result = pool.submit(with_environment, dict(os.environ), work)
        return result.result()


def needs_own_process(job: Job) -> bool:
    """Whether it may leave something behind: a user's code, compiled kernels, a launcher or TensorBoard's thread."""
    compute = job.compute
    return job.method_file is not None or compute.compile or compute.processes > 1 or compute.live == "tensorboard"


class Worker:
    """A process on some GPUs, or none. It ends with its first failure, so that no other run inherits the damage."""

    def __init__(self, job: Job, gpus: list[str]) -> None:
        self.job = job
        self.gpus = gpus
        self._line: Any
        self._line, theirs = multiprocessing.Pipe()
        self.process = start_process(job.compute, _serve, theirs, gpus, os.getpid())
        theirs.close()
        self.take(job)

    @property
    def signals(self) -> list[Any]:
        """For `multiprocessing.connection.wait`, which returns when the job has ended."""
        return [self._line, self.process.sentinel]

    def can_take(self, job: Job) -> bool:
        # Accelerate keeps the first device that a process asks for.
        return self.process.is_alive() and job.compute == self.job.compute and not needs_own_process(job)

    def take(self, job: Job) -> None:
        self.job = job
        with suppress(OSError):  # it has died, which `outcome` reports
            self._line.send(job)

    def outcome(self) -> int | None:
        """How its job ended: an Outcome, or the exit code of a process that died. None while the job goes on."""
        alive = self.process.is_alive()
        with suppress(EOFError, OSError):
            if self._line.poll():
                return int(self._line.recv())
            if alive:
                return None
        self.process.join()
        return self.process.exitcode

    def hang_up(self) -> None:
        """Have it checkpoint any run and end. `terminate` would give it no time for that on Windows."""
        with suppress(OSError):
            self._line.send(None)

    def join(self) -> None:
        self.process.join()
        self._line.close()


def _serve(line: Connection, gpus: list[str], owner: int) -> None:
    """The body of a worker. It answers a job that leaves it fit for another, and exits with any other's outcome."""
    jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()

    def listen() -> None:
        with suppress(EOFError, OSError):
            while job := line.recv():
                jobs.put(job)
        jobs.put(None)  # a run in its last lines lets the signal pass
        signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # before training begins there is nothing to save
    threading.Thread(target=listen, daemon=True).start()
    import_module(PRELOAD)
    become_child(gpus, owner)
    while job := jobs.get():
        outcome = carry_out(job)
        if outcome not in (Outcome.DONE, Outcome.BUSY) or needs_own_process(job):
            sys.exit(outcome)
        _free_memory()
        with suppress(OSError):  # the owner has died
            line.send(int(outcome))


def _free_memory() -> None:
    """A run's objects refer to each other, so its weights and images would outlive it."""
    import torch

    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
