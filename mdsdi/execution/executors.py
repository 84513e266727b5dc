"""The places where a sweep's runs can go, behind one protocol."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Protocol

from mdsdi.execution.local import train_locally
from mdsdi.spec.config import Config
from mdsdi.training.job import Job, in_phases

ExecutorName = Literal["local", "slurm"]


class Executor(Protocol):
    # Whether the runs use this machine, so that timing a step here says how long they will take.
    runs_here: ClassVar[bool]

    def __init__(self, config: Config) -> None: ...

    def train(self, jobs: Sequence[Job]) -> None:
        """Return when every job is stored, with the runs that it builds on. Failures are raised at the end."""


@dataclass(frozen=True)
class LocalExecutor:
    runs_here: ClassVar[bool] = True
    config: Config

    def train(self, jobs: Sequence[Job]) -> None:
        train_locally(jobs, self.config.compute)


@dataclass(frozen=True)
class SlurmExecutor:
    runs_here: ClassVar[bool] = False
    config: Config

    def train(self, jobs: Sequence[Job]) -> None:
        from mdsdi.execution.slurm import train_on_slurm  # submitit needs signals that Windows lacks

        for phase in in_phases(jobs):
            train_on_slurm(phase, self.config.compute, self.config.slurm)


EXECUTORS: dict[ExecutorName, type[Executor]] = {"local": LocalExecutor, "slurm": SlurmExecutor}
