"""The stages `train` and `ablate`: train what the store lacks, and link the runs into the output."""

import os
from pathlib import Path

from mdsdi.config import Compute
from mdsdi.data.stored import read_info
from mdsdi.params_file import read_values
from mdsdi.pipeline.plans import read_plan
from mdsdi.plan import Cell, PlannedRun
from mdsdi.project import DATASETS, split_file, user_path
from mdsdi.settings import parse
from mdsdi.store import Store, link_run
from mdsdi.training.job import Job
from mdsdi.training.local import train_locally


def job_for(
    cell: Cell, run: PlannedRun, compute: Compute, store: Store, dataset: Path, split: Path | None = None
) -> Job:
    return Job(
        label=cell.label(run),
        spec=run.spec,
        compute=compute,
        store=str(store.root),
        dataset=str(dataset.absolute()),
        fingerprint=read_info(dataset).fingerprint,
        split_file=str(split.absolute()) if split else None,
        method_file=str(user_path(cell.method_file).absolute()) if cell.method_file else None,
    )


def train(cell_id: str) -> None:
    cell, store = read_plan(f"train/{cell_id}", Cell), Store.open()
    # Read here and not from the plan, so that changing it reruns nothing.
    compute = parse(Compute, read_values().get("compute"), "compute")
    jobs = [
        job_for(
            cell, run, compute, store, DATASETS / cell.dataset, split_file(cell.dataset, cell.test_env, run.spec.seed)
        )
        for run in cell.runs
    ]
    if os.environ.get("MDSDI_RETRAIN"):
        for job in jobs:
            job.slot.discard()
    if stored := sum(job.slot.finished for job in jobs):
        print(f"{stored} of {len(jobs)} run(s) taken from the store.")
    train_locally(jobs, compute)
    for run, job in zip(cell.runs, jobs, strict=True):
        link_run(job.slot.folder, cell.folder(run))
