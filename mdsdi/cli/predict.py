import importlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from mdsdi.cli.options import Assignments, MaxError, MethodFile, Model
from mdsdi.util.imports import uncollected


def _import_quickly(model: Path) -> None:
    with uncollected():
        from mdsdi.evaluation.lean_imports import import_network_alone

        importlib.import_module("mdsdi.commands.predict")
        import_network_alone(model)


def predict(
    model: Model,
    images: Annotated[
        list[Path], typer.Argument(metavar="IMAGE...", help="Image files, or folders, archives or sheets of them.")
    ],
    method_file: MethodFile = None,
    error_column: Annotated[
        bool, typer.Option("--error-column", help="Always end with a column that says why an image was unreadable.")
    ] = False,
    max_error: MaxError = None,
    assignments: Assignments = None,
) -> None:
    """Print each image's class and the probability of every class, as CSV."""
    if "torch" not in sys.modules and not method_file:  # this process is the command's alone
        _import_quickly(model)
    from mdsdi.commands import predict as command

    command.predict(model, images, sys.stdout, method_file, error_column, max_error, assignments)
