"""The command line of `mdsdi sweep` and `mdsdi doctor`."""

from functools import partial
from typing import Annotated, Literal

import typer

from mdsdi.options import comma_separated


def sweep(
    executor: Annotated[Literal["local", "slurm"], typer.Option(help="Where the runs go.")] = "local",
    jobs: Annotated[
        int | None, typer.Option(metavar="COUNT", min=1, help="Runs at once. Default: what the machine holds.")
    ] = None,
) -> None:
    """Train the grid's missing runs side by side. `dvc repro` then only collects them."""
    from mdsdi.execution import sweep as command

    command.sweep(executor, jobs, partial(print, flush=True))
    print("Every run is stored. Next: dvc repro")


def doctor(
    device: Annotated[Literal["auto", "cpu", "cuda", "mps"], typer.Option(help="The device to check.")] = "auto",
    methods: Annotated[str | None, typer.Option(metavar="NAME,...", help="Check only these. Default: all.")] = None,
) -> None:
    """Check every method and resuming on this machine, time each precision, and say which settings to use."""
    from mdsdi.execution import doctor as command

    command.doctor(device, comma_separated(methods), partial(print, flush=True))
