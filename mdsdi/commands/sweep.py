"""Training a project's grid outside DVC."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from mdsdi.execution.executors import EXECUTORS, ExecutorName
from mdsdi.execution.jobs import prepared_jobs
from mdsdi.planning.params import load_config
from mdsdi.store import Store
from mdsdi.training.job import Job, in_phases
from mdsdi.util.errors import UserError, nearest


def sweep(executor_name: ExecutorName = "local", jobs: int | None = None, say: Callable[[str], None] = print) -> None:
    """`mdsdi sweep`: store every run of the grid. `jobs` takes the place of `compute.jobs`."""
    if executor_name not in EXECUTORS:
        raise UserError(f"There is no executor '{executor_name}'. {nearest(executor_name, EXECUTORS)}")
    config = load_config()
    if jobs:
        config = replace(config, compute=replace(config.compute, jobs=jobs))
    executor = EXECUTORS[executor_name](config)
    planned = prepared_jobs(config, Store.open())
    say(_what_is_missing(planned))
    if executor.runs_here:
        from mdsdi.commands.estimate import forecast

        if notice := forecast(planned, config):
            say(notice)
    executor.train(planned)


def _what_is_missing(planned: Sequence[Job]) -> str:
    missing = sum(not job.slot.finished for job in planned)
    sentence = f"{missing:,} of {len(planned):,} runs to train"
    if ingredients := sum(map(len, in_phases(planned))) - missing:
        sentence += f", and {ingredients:,} that they build on"
    return f"{sentence}."
