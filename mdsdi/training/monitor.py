"""What an executor shows and remembers while its jobs run."""

from collections.abc import Iterable, Sequence

from mdsdi.errors import UserError
from mdsdi.progress import Bars
from mdsdi.runs import read_result
from mdsdi.training.job import Job

OVERALL = "All runs (steps)"
MOST_BARS = 12


class Monitor:
    def __init__(self, jobs: Sequence[Job], bars: Bars) -> None:
        self.bars = bars
        self.count, self.ended = len(jobs), 0
        self.total_steps, self.ended_steps = sum(job.spec.backbone.steps for job in jobs), 0
        self.failures: list[str] = []

    def show(self, active: Iterable[Job]) -> None:
        steps = [(job, progress.step) for job in active if (progress := job.slot.progress())]
        if self.count > 1:
            self.bars.show(OVERALL, self.ended_steps + sum(step for _, step in steps), self.total_steps)
        for job, step in steps[:MOST_BARS]:
            self.bars.show(job.label, step, job.spec.backbone.steps)

    def end(self, job: Job, unexplained: str = "it failed") -> None:
        """Report a job that is stored or has failed. `unexplained` serves if the worker left no reason."""
        self.ended += 1
        self.ended_steps += job.spec.backbone.steps
        self.bars.close(job.label)
        if job.slot.finished:
            outcome = read_result(job.slot.folder).summary
        else:
            if not (reason := job.slot.failure()):
                job.slot.report_failure(reason := unexplained)
            self.failures.append(f"{job.label}: {reason}")
            outcome = "FAILED"
        self.bars.say(f"[{self.ended}/{self.count}] {job.label}: {outcome}")

    def raise_failures(self) -> None:
        if self.failures:
            lines = "\n".join(f"  {failure}" for failure in self.failures)
            raise UserError(
                f"{len(self.failures)} of {self.count} run(s) failed. Any others are stored; repeat the command to "
                f"retry these.\n{lines}"
            )
