"""`mdsdi embed` and `mdsdi data audit`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from mdsdi.cli.options import SOURCE_HELP, AsJson, Assignments, Params

Data = Annotated[str, typer.Argument(metavar="DATA", help=SOURCE_HELP)]
Backbone = Annotated[
    str | None, typer.Option(metavar="NAME", help="The network that gives the features, if not DINOv2-small.")
]


def embed(
    data: Data,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The Parquet file to write.")] = Path("features.parquet"),
    backbone: Backbone = None,
    assignments: Assignments = None,
    params: Params = None,
) -> None:
    """Write each image's frozen features, with its path, domain and label, as Parquet."""
    from mdsdi.commands import embed as command

    table = command.embed(data, out, backbone, assignments, params)
    print(f"{out} holds {table.num_rows:,} images, with {table['features'].type.list_size:,} features each.")


def audit(
    data: Data,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Receives the findings and a page.")] = Path("audit"),
    backbone: Backbone = None,
    as_json: AsJson = False,
    assignments: Assignments = None,
    params: Params = None,
) -> None:
    """Rank likely wrong labels, near copies, and classes that the site gives away."""
    from mdsdi.commands import audit as command

    found = command.audit(data, out, backbone, assignments, params)
    if as_json:
        print(json.dumps(found.as_json(), indent=1))
    else:
        print("\n".join(found.sentences()))
        print(f"\nThe pictures are in {out / command.REPORT_FILE}, and the ranking in {out / command.FINDINGS_FILE}.")
