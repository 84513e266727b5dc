"""The command line of `mdsdi train`."""

from pathlib import Path
from typing import Annotated

import typer

import mdsdi
from mdsdi.options import SOURCE_HELP, Assignments, Params


def train(
    data: Annotated[str, typer.Option(metavar="SOURCE", help=SOURCE_HELP)],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Receives model.safetensors and result.json.")],
    test_env: Annotated[
        list[str] | None, typer.Option(metavar="DOMAIN,...", help="The domains to hold out. Without one, all train.")
    ] = None,
    method: Annotated[
        str, typer.Option(metavar="NAME|FILE.py", help="A method's name, or the Python file of your own.")
    ] = "mdsdi",
    seed: Annotated[int, typer.Option(metavar="NUMBER", min=0, help="Of the split, the batches and the weights.")] = 0,
    assignments: Assignments = None,
    params: Params = None,
    force: Annotated[bool, typer.Option("--force", help="Replace another finished run in DIR.")] = False,
    frozen: Annotated[bool, typer.Option("--frozen", help="Train on frozen features: seconds on a CPU.")] = False,
    tuned: Annotated[bool, typer.Option("--tuned", help="Fine-tune briefly: minutes on a CPU.")] = False,
) -> None:
    """Train one run, without DVC or git. Repeat the command to resume it."""
    result = mdsdi.train(
        data, out, test_env, method, seed, frozen=frozen, settings=assignments, params=params, force=force, tuned=tuned
    )
    if result.text:
        print(result.text)
