"""Carrying out one job: in this process, or on several through `accelerate launch`."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import psutil

from mdsdi.errors import UserError
from mdsdi.spec.config import Compute
from mdsdi.spec.records import write_record
from mdsdi.training.job import Job, Outcome
from mdsdi.util.gpus import visible_gpus
from mdsdi.util.machine import keep_freed_memory
from mdsdi.util.signals import stop_requests


@dataclass(frozen=True)
class Nodes:
    """The machines of one run, and where their first process listens. Port 0 takes a free one."""

    count: int = 1
    rank: int = 0
    address: str = "127.0.0.1"
    port: int = 0


def carry_out(job: Job, nodes: Nodes | None = None) -> Outcome:
    if job.compute.processes > 1:
        return _launch(job, nodes or Nodes())
    from mdsdi.training.worker import attempt

    return attempt(job)


def become_child(gpus: list[str], owner: int) -> None:
    """Ready this process to train on these GPUs, for as long as the process `owner` lives."""
    from mdsdi.training.worker import stop_with

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # before training begins there is nothing to save
    if gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    stop_with(owner)
    keep_freed_memory()


def child_main(job: Job, gpus: list[str], owner: int, nodes: Nodes | None = None) -> None:
    """The body of a process that takes one job, and exits with its outcome."""
    become_child(gpus, owner)
    sys.exit(carry_out(job, nodes))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def required_gpus(compute: Compute) -> list[str]:
    """The GPUs to train on. None means the CPU, which `device: cuda` rules out."""
    gpus = visible_gpus(compute.device)
    if compute.device == "cuda" and not gpus:
        raise UserError(
            f"compute.device is cuda, but torch {version('torch')} finds no GPU. Check the driver, "
            "CUDA_VISIBLE_DEVICES and that this torch is built for CUDA, or set compute.device to auto or cpu."
        )
    return gpus


def _launch(job: Job, nodes: Nodes) -> Outcome:
    processes = job.compute.processes
    gpus = required_gpus(job.compute)
    if gpus and len(gpus) * nodes.count < processes:
        raise UserError(f"compute.processes is {processes}, with {len(gpus)} GPU(s) on each of {nodes.count} node(s).")
    environment = {"OMP_NUM_THREADS": str(job.compute.threads), **os.environ}
    if not gpus:
        # `accelerate launch --cpu --num_processes 2` would silently start one process.
        environment["ACCELERATE_USE_CPU"] = "true"
    if nodes.address == "127.0.0.1" and sys.platform == "linux":
        environment.setdefault("GLOO_SOCKET_IFNAME", "lo")
    options = {
        "num_processes": processes,
        "num_machines": nodes.count,
        "machine_rank": nodes.rank,
        "main_process_ip": nodes.address,
        "main_process_port": nodes.port or free_port(),
        "gpu_ids": "all",  # of those visible to this run; a saved configuration may name others
        "mixed_precision": "no",
        "dynamo_backend": "no",
    }
    command = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--same_network"]
    command += [f"--{name}={value}" for name, value in options.items()]
    job.slot.failure_file.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as folder, stop_requests() as stop, Path(folder, "log").open("w+") as log:
        write_record(Path(folder, "job.json"), "job", job)
        command += ["-m", "mdsdi.training.worker", str(Path(folder, "job.json")), str(os.getpid())]
        # A session of its own: the launcher would answer a signal by killing workers that are still saving.
        launcher = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        while launcher.poll() is None:
            with suppress(subprocess.TimeoutExpired):
                launcher.wait(0.2)
            if stop.is_set():
                with suppress(psutil.NoSuchProcess):
                    for worker in psutil.Process(launcher.pid).children():
                        worker.terminate()
        if job.slot.finished:
            return Outcome.DONE
        if stop.is_set():
            return Outcome.INTERRUPTED
        if launcher.returncode and not job.slot.failure():
            log.seek(0)
            job.slot.report_failure(
                f"`accelerate launch` failed; its output is in {job.slot.failure_file}.", log.read()
            )
        return Outcome.FAILED if launcher.returncode else Outcome.BUSY
