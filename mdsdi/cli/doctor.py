from functools import partial
from typing import Annotated, Literal

import typer

from mdsdi.cli.options import comma_separated


def doctor(
    device: Annotated[Literal["auto", "cpu", "cuda", "mps"], typer.Option(help="The device to check.")] = "auto",
    methods: Annotated[str | None, typer.Option(metavar="NAME,...", help="Check only these. Default: all.")] = None,
) -> None:
    """Check every method and resuming on this machine, time each precision, and say which settings to use."""
    from mdsdi.commands import doctor as command

    command.doctor(device, comma_separated(methods), partial(print, flush=True))
