from functools import partial
from typing import Annotated, Literal

import typer


def sweep(
    executor: Annotated[Literal["local", "slurm"], typer.Option(help="Where the runs go.")] = "local",
    jobs: Annotated[
        int | None, typer.Option(metavar="COUNT", min=1, help="Runs at once. Default: what the machine holds.")
    ] = None,
) -> None:
    """Train the grid's missing runs side by side. `dvc repro` then only collects them."""
    from mdsdi.commands import sweep as command

    command.sweep(executor, jobs, partial(print, flush=True))
    print("Every run is stored. Next: dvc repro")
