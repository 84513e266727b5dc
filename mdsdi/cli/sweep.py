from dataclasses import replace
from typing import Annotated, Literal

import typer


def sweep(
    executor: Annotated[Literal["local", "slurm"], typer.Option(help="Where the runs go.")] = "local",
    jobs: Annotated[
        int | None, typer.Option(metavar="COUNT", min=1, help="Runs at once. Default: what the machine holds.")
    ] = None,
) -> None:
    """Train the grid's missing runs side by side. `dvc repro` then only collects them."""
    from mdsdi.execution.jobs import prepared_jobs
    from mdsdi.planning.params import load_config
    from mdsdi.store import Store
    from mdsdi.training.job import in_phases

    config = load_config()
    compute = replace(config.compute, jobs=jobs or config.compute.jobs)
    planned = prepared_jobs(config, Store.open())
    missing = sum(not job.slot.finished for job in planned)
    others = sum(map(len, in_phases(planned))) - missing
    print(
        f"{missing:,} of {len(planned):,} runs to train{f', and {others:,} that they build on' * bool(others)}.",
        flush=True,
    )
    if executor == "slurm":
        from mdsdi.execution.slurm import train_on_slurm

        for phase in in_phases(planned):
            train_on_slurm(phase, compute, config.slurm)
    else:
        from mdsdi.commands.estimate import forecast
        from mdsdi.execution.local import train_locally

        if notice := forecast(planned, replace(config, compute=compute)):
            print(notice, flush=True)
        train_locally(planned, compute)
    print("Every run is stored. Next: dvc repro")
