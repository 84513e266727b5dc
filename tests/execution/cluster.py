"""Slurm's commands as shell scripts over a folder of files, with a clock that the test turns."""

import os
import shutil
from pathlib import Path

from tests.harness import train

SCRIPTS = {
    "srun": "",
    "scontrol": "echo 'MaxArraySize            = 1001'",
    "squeue": """
        [ -e down ] && echo 'slurm_load_jobs error: Unable to contact slurm controller' >&2 && exit 1
        case "$*" in *--all*) ;; *) [ -e hidden ] && exit 0 ;; esac
        ls queue""",
    "sbatch": """
        last=$(sed -n 's/^#SBATCH --array=0-\\([0-9]*\\).*/\\1/p' "$1")
        if [ -e limit ] && [ $(($(ls queue | wc -l) + ${last:-0} + 1)) -gt $(cat limit) ]; then
            cat refusal >&2; exit 1
        fi
        id=$(($(ls scripts | wc -l) + 100)); cp "$1" scripts/$id
        if [ -z "$last" ]; then touch queue/$id; else for n in $(seq 0 $last); do touch queue/${id}_$n; done; fi
        echo "Submitted batch job $id" """,
}
SUBMIT_LIMIT = (
    "sbatch: error: QOSMaxSubmitJobPerUserLimit\nsbatch: error: Batch job submission failed: "
    "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"
)


class Cluster:
    """It stands in for the module `time` too: each sleep calls `meanwhile`, which by default runs one task."""

    def __init__(self, folder, store):
        self.folder, self.store, self.now, self.tasks_run = folder, store, 0, 0
        self.meanwhile = self.run_one
        for name in ("bin", "queue", "scripts"):
            (folder / name).mkdir(parents=True)
        for name, script in SCRIPTS.items():
            (folder / "bin" / name).write_text(f"#!/bin/sh\ncd '{folder}'\n{script}\n")
            (folder / "bin" / name).chmod(0o755)
        self.path = f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
        self.set("refusal", SUBMIT_LIMIT)

    def set(self, name, value=""):
        """`down`, `hidden`, `limit` or `refusal`."""
        (self.folder / name).write_text(str(value))

    @property
    def queue(self):
        return sorted(file.name for file in (self.folder / "queue").iterdir())

    @property
    def scripts(self):
        return [file.read_text() for file in sorted((self.folder / "scripts").iterdir())]

    def run_one(self):
        from submitit.core.utils import DelayedSubmission

        from mdsdi.spec.records import read_record
        from mdsdi.training.job import Job

        for task in self.queue[:1]:
            [envelope] = self.store.rglob(f"{task}_submitted.pkl")
            train(read_record(Path(DelayedSubmission.load(envelope).args[0]), "job", Job))
            (self.folder / "queue" / task).unlink()
            self.tasks_run += 1

    def cancel_all(self):
        shutil.rmtree(self.folder / "queue")
        (self.folder / "queue").mkdir()

    def monotonic(self):
        return self.now

    def sleep(self, _):
        self.now += 60
        assert self.now < 6000, "the sweep does not end"
        self.meanwhile()
