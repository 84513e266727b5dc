from pathlib import Path
from typing import Annotated

import typer

from mdsdi.cli.options import Assignments, MaxError, MethodFile, Model


def export(
    model: Model,
    out: Annotated[Path, typer.Option(metavar="FILE.onnx", help="The file to write.")],
    check: Annotated[
        list[Path] | None, typer.Option(metavar="IMAGES", help="Images that must get the same class in both.")
    ] = None,
    method_file: MethodFile = None,
    portable: Annotated[
        bool, typer.Option("--portable", help="Do without ONNX's antialiasing, which TensorRT refuses. Same results.")
    ] = False,
    max_error: MaxError = None,
    assignments: Assignments = None,
) -> None:
    """Write a model as ONNX, with its preprocessing and class names, checked under onnxruntime."""
    from mdsdi.commands import export as command
    from mdsdi.evaluation.export import CONTRACT

    print(
        f"Wrote {out}.",
        command.export(model, out, check or [], method_file, portable, max_error, assignments),
        f"\n{CONTRACT}",
    )
