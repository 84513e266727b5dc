"""Jobs as Slurm arrays, through submitit."""

import re
import subprocess
import time
import uuid
from collections.abc import Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import submitit

from mdsdi.execution.launch import Nodes
from mdsdi.execution.local import death_notice, start_child
from mdsdi.execution.monitor import Monitor
from mdsdi.spec.config import Compute, Slurm
from mdsdi.spec.records import read_record, write_record
from mdsdi.training.job import Job
from mdsdi.training.outcome import Outcome
from mdsdi.util.errors import UserError
from mdsdi.util.progress import Bars
from mdsdi.util.signals import STOP_SIGNALS

POLL_SECONDS = 5.0
QUEUE_POLL_SECONDS = 20.0
DEFAULT_ARRAY_SIZE = 1000
MOST_REQUEUES = 1000
WARNING_SECONDS = 90
KILL_WAIT_SECONDS = 120


class ArrayTask:
    """What a node runs: one job, in a child that can checkpoint while submitit asks for a requeue."""

    def __init__(self) -> None:
        self.child: BaseProcess | None = None

    def __call__(self, job_file: str) -> None:
        job = read_record(Path(job_file), "job", Job)
        while not job.slot.finished:
            if job.slot.being_trained and _nodes().count == 1:
                time.sleep(POLL_SECONDS)
                continue
            self.child = start_child(job, [], _nodes())
            self.child.join()
            code = self.child.exitcode or 0
            if code == Outcome.INTERRUPTED or -code in STOP_SIGNALS:
                # Slurm is ending the job. Returning would mark it complete, and it would not be requeued.
                time.sleep(KILL_WAIT_SECONDS)
            elif code not in (Outcome.DONE, Outcome.BUSY):
                if not job.slot.failure():
                    job.slot.report_failure(death_notice(code))
                raise UserError(str(job.slot.failure()))

    def checkpoint(self, job_file: str) -> submitit.helpers.DelayedSubmission:
        """submitit calls this on pre-emption and shortly before the time limit."""
        if self.child:
            self.child.terminate()
            self.child.join()
        return submitit.helpers.DelayedSubmission(ArrayTask(), job_file)


def _nodes() -> Nodes:
    environment = submitit.JobEnvironment()
    if environment.num_nodes == 1:
        return Nodes()
    port = 20_000 + sum(int(part) for part in re.findall(r"\d+", environment.job_id)) % 20_000
    return Nodes(environment.num_nodes, environment.node, environment.hostnames[0], port)


def _slurm_says(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except FileNotFoundError:
        raise UserError(f"Slurm's `{command[0]}` is not here. Use a login node, or --executor local.") from None
    except subprocess.CalledProcessError as error:
        raise UserError(f"Slurm's `{command[0]}` failed: {error.stderr.strip()}") from None


def array_size(settings: Slurm) -> int:
    limit = re.search(r"MaxArraySize\s*=\s*(\d+)", _slurm_says("scontrol", "show", "config"))
    allowed = max(1, int(limit[1])) if limit else DEFAULT_ARRAY_SIZE
    return min(allowed, settings.max_array_size or allowed)


def _queued() -> set[str] | None:
    """Our jobs that wait or run, or None while the controller does not answer. Unlike sacct, it needs no database."""
    try:
        return set(_slurm_says("squeue", "--me", "--array", "--noheader", "--format=%i").split())
    except UserError:
        return None


def _executor(folder: Path, settings: Slurm, compute: Compute, runs: int) -> submitit.SlurmExecutor:
    options: dict[str, Any] = {
        "job_name": "mdsdi",
        "time": settings.minutes,
        "partition": settings.partition,
        "account": settings.account,
        "nodes": settings.nodes,
        "ntasks_per_node": 1,
        "cpus_per_task": settings.cpus_per_node,
        "gpus_per_node": settings.gpus_per_node or None,
        "mem": settings.memory_gb and f"{settings.memory_gb}G",
        "array_parallelism": compute.jobs or runs,
        "signal_delay_s": min(WARNING_SECONDS, settings.minutes * 20),
        "additional_parameters": {"requeue": True, **settings.options},
    }
    executor = submitit.SlurmExecutor(folder, max_num_timeout=MOST_REQUEUES)
    executor.update_parameters(**{key: value for key, value in options.items() if value is not None})
    return executor


def train_on_slurm(jobs: Sequence[Job], compute: Compute, settings: Slurm) -> None:
    """Submit the missing jobs and follow them to their end. They go on if this process is stopped."""
    jobs = [job for job in jobs if not job.slot.finished]
    if not jobs:
        return
    if compute.processes % settings.nodes:
        raise UserError(
            f"compute.processes ({compute.processes}) must be a multiple of slurm.nodes ({settings.nodes})."
        )
    size = array_size(settings)
    folder = Path(jobs[0].store) / "slurm" / uuid.uuid4().hex[:8]
    active: dict[str, tuple[Job, Path]] = {}
    with Bars() as bars:
        for start in range(0, len(jobs), size):
            array = jobs[start : start + size]
            files = [folder / f"{job.slot.key}.json" for job in array]
            for job, file in zip(array, files, strict=True):
                job.slot.failure_file.unlink(missing_ok=True)
                write_record(file, "job", job)
            try:
                submitted = _executor(folder, settings, compute, len(array)).map_array(ArrayTask(), map(str, files))
            except submitit.core.utils.FailedJobError as error:
                raise UserError(f"Slurm refused the jobs: {error}. Check the `slurm` section of params.yaml.") from None
            active |= {task.job_id: (job, task.paths.stderr) for task, job in zip(submitted, array, strict=True)}
            bars.say(f"Submitted {len(array)} run(s) as job {submitted[0].job_id.split('_')[0]}; logs are in {folder}.")
        monitor = Monitor(jobs, bars)
        _follow(active, monitor)
    for transient in folder.glob("*.pkl"):  # submitit's own envelopes
        transient.unlink()
    monitor.raise_failures()


def _follow(active: dict[str, tuple[Job, Path]], monitor: Monitor) -> None:
    """Watch the store often and the queue seldom, until no job of ours is left in the queue."""
    ours, asked_at = set(active), time.monotonic()
    while ours:
        time.sleep(POLL_SECONDS)
        if not active or time.monotonic() - asked_at > QUEUE_POLL_SECONDS:
            queued, asked_at = _queued(), time.monotonic()
            ours = ours if queued is None else ours & queued
        for job_id, (job, log) in list(active.items()):
            if job.slot.finished or job_id not in ours:
                del active[job_id]
                monitor.end(job, f"Slurm ended job {job_id} before the run was stored; see {log}.")
        monitor.show(job for job, _ in active.values())
