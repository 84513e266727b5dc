"""The runs of a comparison's methods. Each is kept in the store, so a repeat trains only what is missing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mdsdi.data.stored import DatasetInfo, read_info
from mdsdi.errors import listed
from mdsdi.execution.jobs import embed_beforehand
from mdsdi.execution.local import train_locally
from mdsdi.planning.planner import Planner
from mdsdi.spec.config import Config
from mdsdi.spec.runs import SPREAD_CURVE, RunResult, read_result
from mdsdi.store import Store
from mdsdi.training.job import Job
from mdsdi.util.machine import release_memory

Announce = Callable[[list[Job]], None]


@dataclass(frozen=True)
class MethodRuns:
    """`by_method` has, for each held-out domain, the run of each seed."""

    info: DatasetInfo
    by_method: dict[str, dict[str, list[RunResult]]]


class Workspace:
    """A stored dataset, and the store that keeps the runs on it."""

    def __init__(self, config: Config, dataset: str, folder: Path, store: Store) -> None:
        self.dataset = dataset
        self.folder = folder
        self.store = store
        self.info = read_info(folder)
        self.domains = list(self.info.domains)
        self.config = config
        if hazards := self.info.hazards:  # all candidates are ranked by one metric
            self.config = replace(config, training=hazards.training_for(config.training, self.domains))

    def planned(self, planner: Planner, name: str, held_out: Sequence[str], seed: int) -> Job:
        held_out = sorted(held_out, key=self.domains.index)
        spec = planner.spec(self.dataset, next(iter(held_out), None), seed)
        label = f"{name}, seed {seed}, {listed(held_out) or 'no domain'} held out"
        spec = replace(spec, also_held_out=tuple(held_out[1:]))
        job = Job.on(self.folder, label, spec, self.config.compute, self.store, planner.file)
        job.slot.discard_if_weightless()
        return job

    def train(self, jobs: Sequence[Job]) -> None:
        embed_beforehand(jobs)
        on_pixels = any(job.spec.backbone.traits.on_pixels for job in jobs)
        if on_pixels:
            release_memory()  # what embedding and timing left here would stand beside every worker's
        train_locally(jobs, self.config.compute, quiet=not on_pixels)


def result_of(job: Job) -> RunResult:
    return read_result(job.slot.folder)


def spread_of(job: Job) -> float:
    """Of a tuned model's logits on its sources, as they were when it was selected."""
    result = result_of(job)
    return next(spread for step, spread in result.curves[SPREAD_CURVE] if step >= (result.selected_step or 0))
