"""Which Slurm task each run was last given to, so that a later sweep can follow it in place of submitting again."""

from pathlib import Path
from typing import NamedTuple

from mdsdi.errors import UserError
from mdsdi.spec.records import read_json, write_json
from mdsdi.training.job import Job


class Submission(NamedTuple):
    job: Job
    task_id: str
    log: Path

    def remember(self) -> None:
        write_json(_file(self.job), "stamp", {"stamp": self.task_id, "log": str(self.log)})

    def forget(self) -> None:
        """Only for a task that has left the queue: it reads submitit's envelopes whenever it starts."""
        for envelope in self.log.parent.glob(f"{self.task_id}_*.pkl"):
            envelope.unlink(missing_ok=True)
        if (last := last_submission(self.job)) and last.task_id == self.task_id:
            _file(self.job).unlink(missing_ok=True)


def _file(job: Job) -> Path:
    return Path(job.store) / "slurm" / "submitted" / f"{job.slot.key}.json"


def last_submission(job: Job) -> Submission | None:
    try:
        noted = read_json(_file(job), "stamp")
    except (FileNotFoundError, UserError):
        return None
    return Submission(job, noted["stamp"], Path(noted["log"]))
