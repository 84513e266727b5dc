"""Jobs side by side on this machine's cores or GPUs, each in a process of its own."""

import multiprocessing
import os
import signal
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import wait
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess

from mdsdi.execution.launch import Nodes, child_main, required_gpus
from mdsdi.execution.monitor import Monitor
from mdsdi.spec.config import Compute
from mdsdi.training.job import Job, in_phases
from mdsdi.training.outcome import Outcome
from mdsdi.util.errors import OUT_OF_MEMORY, UserError
from mdsdi.util.machine import spare_threads, usable_cores
from mdsdi.util.progress import Bars
from mdsdi.util.signals import STOP_SIGNALS, Interrupted, stop_requests

POLL_SECONDS = 0.25
BUSY_PAUSE_SECONDS = 1.0


def seats(compute: Compute, jobs: Sequence[Job]) -> list[list[str]]:
    """One entry for each run that goes at once: the GPUs that it gets."""
    if gpus := required_gpus(compute):
        if len(gpus) < compute.processes:
            raise UserError(f"compute.processes is {compute.processes}, but there are {len(gpus)} GPU(s). Lower it.")
        teams = [
            gpus[start : start + compute.processes]
            for start in range(0, len(gpus) - compute.processes + 1, compute.processes)
        ]
        return [teams[index % len(teams)] for index in range(compute.jobs or len(teams) * compute.runs_per_gpu)]
    if compute.device == "mps":
        return [[] for _ in range(compute.jobs or compute.runs_per_gpu)]
    count = max(1, usable_cores() // (compute.threads * compute.processes))
    # Three small runs sharing two cores end sooner than two and then one.
    if len(jobs) == count + 1 and all(job.spec.backbone.kind == "convnet" for job in jobs):
        count += 1
    return [[] for _ in range(compute.jobs or count)]


def _warm_context(compute: Compute) -> BaseContext:
    """The fork server imports the training stack once, and holds no thread or CUDA context that a fork would break."""
    if not hasattr(os, "fork") or compute.device == "mps":  # Metal refuses a forked process
        return multiprocessing.get_context("spawn")
    from multiprocessing import forkserver

    forkserver.set_forkserver_preload(["mdsdi.execution.preload"])
    forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def start_child(job: Job, gpus: list[str], nodes: Nodes | None = None) -> BaseProcess:
    context = _warm_context(job.compute)
    child: BaseProcess = context.Process(target=child_main, args=(job, gpus, os.getpid(), nodes))  # type: ignore[attr-defined]
    child.start()
    return child


def death_notice(exit_code: int | None) -> str:
    if exit_code == -signal.SIGKILL:
        return f"The system killed it, most likely for its memory. {OUT_OF_MEMORY}"
    return f"Its process ended with code {exit_code}; see any message above."


def train_locally(jobs: Sequence[Job], compute: Compute, quiet: bool = False) -> None:
    """Return when every job is stored, by us or by another worker. A failure is raised after the rest are done."""
    for phase in in_phases(jobs):
        _train_side_by_side(phase, compute, quiet)


def _train_side_by_side(jobs: list[Job], compute: Compute, quiet: bool) -> None:
    _warm_context(compute)  # it imports torch while this process does, to ask for the GPUs
    free = seats(compute, jobs)
    if free[0] and compute.loader_threads is None:
        threads = spare_threads(min(len(free), len(jobs)) * compute.processes)
        jobs = [replace(job, compute=replace(job.compute, loader_threads=threads)) for job in jobs]
    waiting = deque(jobs)
    running: dict[BaseProcess, tuple[Job, list[str]]] = {}
    with Bars() as bars, stop_requests() as stop:
        monitor = Monitor(waiting, bars, quiet)
        try:
            while (waiting or running) and not stop.is_set():
                for _ in range(len(waiting)):
                    if not free or stop.is_set():
                        break
                    job = waiting.popleft()
                    if job.slot.finished:
                        monitor.end(job)
                    elif job.slot.being_trained:
                        waiting.append(job)
                    else:
                        gpus = free.pop(0)
                        running[start_child(job, gpus)] = job, gpus
                if running:
                    wait([child.sentinel for child in running], POLL_SECONDS)
                elif waiting:
                    time.sleep(BUSY_PAUSE_SECONDS)
                for child in [child for child in running if not child.is_alive()]:
                    job, gpus = running.pop(child)
                    free.append(gpus)
                    if child.exitcode == Outcome.BUSY:
                        waiting.append(job)
                    elif child.exitcode == Outcome.INTERRUPTED or -(child.exitcode or 0) in STOP_SIGNALS:
                        stop.set()
                    else:
                        monitor.end(job, death_notice(child.exitcode))
                monitor.show([job for job, _ in running.values()] or waiting)
        except (EOFError, BrokenPipeError):
            if not stop.is_set():  # else the signal also ended the fork server, while it started
                raise
        finally:
            for child in running:
                child.terminate()
            for child in running:
                child.join()
        if stop.is_set():
            raise Interrupted
    monitor.raise_failures()
