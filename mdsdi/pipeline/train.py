"""The stages `train` and `ablate`: train what the store lacks, and link the runs into the output."""

import os

from mdsdi.execution.jobs import job_for
from mdsdi.planning.grid import TrainStage
from mdsdi.planning.stage_plans import read_plan
from mdsdi.spec.config import Compute, parse_compute
from mdsdi.spec.paths import DATASETS, MODELS, split_file
from mdsdi.spec.runs import RECORD_FILE
from mdsdi.store import Store, link_run
from mdsdi.training.job import Job
from mdsdi.util.files import link, write_file


def train(stage_id: str) -> None:
    stage = read_plan(f"train/{stage_id}", TrainStage)
    if stage.skipped:
        # DVC requires every stage of its matrix to leave an output.
        write_file(MODELS / stage.id / "skipped.txt", f"{stage.name} {stage.skipped}.\n")
        print(f"Nothing to train: {stage.name} {stage.skipped}.")
        return
    store = Store.open()
    jobs = _jobs(stage, Compute(), store)
    if os.environ.get("MDSDI_RETRAIN"):
        for job in jobs:
            job.slot.discard()
    if stored := sum(job.slot.finished for job in jobs):
        print(f"{stored} of {len(jobs)} run(s) taken from the store.")
    if imported := sum(job.slot.imported for job in jobs):
        print(f"{imported} of {len(jobs)} run(s) imported as records.")
    if stored + imported < len(jobs):
        _train_missing(stage, store)
    for run, job in zip(stage.runs, jobs, strict=True):
        link_run(job.slot.folder, stage.folder(run))
        if job.slot.imported:
            link(job.slot.record_file, stage.folder(run) / RECORD_FILE)


def _jobs(stage: TrainStage, compute: Compute, store: Store) -> list[Job]:
    dataset = DATASETS / stage.dataset
    return [
        job_for(stage, run, compute, store, dataset, split_file(stage.dataset, stage.env, run.spec.seed))
        for run in stage.runs
    ]


def _train_missing(stage: TrainStage, store: Store) -> None:
    """Most stages only collect what `sweep` trained, and need neither params.yaml nor the workers' code."""
    from mdsdi.execution.local import train_locally
    from mdsdi.spec.params_file import read_values

    # Read here and not from the plan, so that changing it reruns nothing.
    compute = parse_compute(read_values())
    train_locally([job for job in _jobs(stage, compute, store) if not job.slot.imported], compute)
