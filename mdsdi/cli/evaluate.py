import json
from pathlib import Path
from typing import Annotated

import typer

from mdsdi.cli.options import SOURCE_HELP, AsJson, Assignments, MethodFile, Model, Params
from mdsdi.util.errors import UserError


def evaluate(
    model: Model,
    data: Annotated[str, typer.Argument(metavar="DATA", help=f"One site's <class>/<image> folder. Or: {SOURCE_HELP}")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Receives a page with a gallery of mistakes, and the logits.")
    ] = None,
    as_json: AsJson = False,
    assignments: Assignments = None,
    params: Params = None,
    method_file: MethodFile = None,
) -> None:
    """Score a saved model on labelled images, such as a new site's."""
    from mdsdi.commands import evaluate as command
    from mdsdi.reporting.site_report import as_text

    found = command.evaluate(model, data, out, assignments, params, method_file)
    summary = found.as_json()
    where = f"The report is {out / 'report.html'}." if out else "--out DIR adds a gallery of mistakes, and the logits."
    print(json.dumps(summary, indent=1) if as_json else f"{as_text(found, summary)}\n\n{where}")
    if found.unreadable and not found.may_skip:
        raise UserError(
            f"The scores leave out {len(found.unreadable):,} unreadable image(s), such as: {found.unreadable[0]}. "
            "Replace them, or accept that with -S data.skip_unreadable=true."
        )
