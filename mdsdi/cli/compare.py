import json
from pathlib import Path
from typing import Annotated

import typer

from mdsdi.cli.options import SOURCE_HELP, AsJson, Assignments, Params, comma_separated, seed_numbers


def compare(
    data: Annotated[str, typer.Argument(metavar="DATA", help=SOURCE_HELP)],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Receives the report and model/.")] = Path("comparison"),
    methods: Annotated[
        str | None,
        typer.Option(metavar="NAME,...", help="Names or Python files. Default: erm,coral,groupdro,mixup,mdsdi"),
    ] = None,
    seeds: Annotated[str | None, typer.Option(metavar="SEED,...", help="Default: 0,1,2")] = None,
    fine_tune: Annotated[bool, typer.Option("--fine-tune", help="Train the `resnet` section. Needs a GPU.")] = False,
    as_json: AsJson = False,
    assignments: Assignments = None,
    params: Params = None,
) -> None:
    """Say which method suits your images and what to expect on a new site, and train it. Minutes on a laptop."""
    from mdsdi.commands import compare as command
    from mdsdi.pipeline.recommend import MODEL_FOLDER
    from mdsdi.reporting.formats import plain
    from mdsdi.reporting.recommendation import accuracy_table, advice

    found = command.compare(
        data, out, comma_separated(methods), seed_numbers(seeds), assignments, params, not fine_tune
    )
    model = out / MODEL_FOLDER
    if as_json:
        print(json.dumps(found.as_json() | {"model": str(model.absolute())}, indent=1))
    else:
        where = f"The model, trained on all domains, is in {model}. The report is {out / 'report.html'}."
        print(plain(accuracy_table(found)), *advice(found), where, sep="\n\n")
