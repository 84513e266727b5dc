"""`mdsdi inspect` and `mdsdi adapt`."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from mdsdi.cli.options import AsJson, Assignments, MethodFile, Model, Params

IMAGES_HELP = "The new site's image files, or folders, archives or sheets of them. They need no labels."
Sources = Annotated[
    str | None, typer.Option(metavar="DATA", help="The data that the model trained on, if it lacks their statistics.")
]


def inspect(
    model: Model,
    images: Annotated[list[Path], typer.Argument(metavar="IMAGE...", help=IMAGES_HELP)],
    pick: Annotated[int, typer.Option(metavar="N", help="List the N images most worth labelling, to fill in.")] = 0,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Receives a page and tables. With --pick it is inspection/.")
    ] = None,
    as_json: AsJson = False,
    sources: Sources = None,
    assignments: Assignments = None,
    params: Params = None,
    method_file: MethodFile = None,
) -> None:
    """Say whether a new site's images differ from the sources, and what accuracy to expect."""
    from mdsdi.commands import inspect as command
    from mdsdi.reporting.inspection_report import findings

    out = command.out_folder(out, pick)
    found = command.inspect(model, images, out, pick, sources, method_file, assignments, params)
    if as_json:
        print(json.dumps(found.as_json(), indent=1))
        return
    print("\n".join(findings(found)))
    if out is None:
        print("\n--out DIR adds a page of pictures, and --pick 20 the images most worth labelling.")
        return
    print(f"\nThe report is {out / command.REPORT_FILE}.")
    if pick:
        sheet = out / command.PICKS_FILE
        words = ["mdsdi", "adapt", model, *images, "--labels", sheet, "--out", "adapted"]
        if sources:
            words += ["--sources", sources]
        for assignment in assignments or []:
            words += ["-S", assignment]
        for option, value in (("--params", params), ("--method-file", method_file)):
            if value:
                words += [option, value]
        print(f"Fill in the labels of {sheet}, then run: {shlex.join(map(str, words))}")


def adapt(
    model: Model,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Receives the adapted model.")],
    images: Annotated[list[Path] | None, typer.Argument(metavar="IMAGE...", help=IMAGES_HELP)] = None,
    labels: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A table of path and label. A label may name a new class.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Use the unlabelled images even where no gain is to be expected.")
    ] = False,
    as_json: AsJson = False,
    sources: Sources = None,
    assignments: Assignments = None,
    params: Params = None,
    method_file: MethodFile = None,
) -> None:
    """Write a copy of a model that is fitted to a new site."""
    from mdsdi.commands import adapt as command

    done = command.adapt(model, images or [], out, labels, sources, force, method_file, assignments, params)
    if as_json:
        print(json.dumps(done.as_json(), indent=1))
        return
    print("\n".join(done.sentences))
    if done.kept_weights:
        print(f"The model in {out} has the weights that it was given.")
    else:
        print(f"{done.changed:,} of {done.images:,} images now get another class. The adapted model is in {out}.")
