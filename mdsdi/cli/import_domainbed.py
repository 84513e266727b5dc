from pathlib import Path
from typing import Annotated, Literal

import typer


def import_domainbed(
    sweep: Annotated[Path, typer.Argument(metavar="DIR", help="A DomainBed sweep's --output_dir.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Also write every table here.")] = None,
    selection: Annotated[
        Literal["validation", "leave_one_out", "oracle"], typer.Option(help="Which of DomainBed's rules.")
    ] = "validation",
) -> None:
    """Print our tables from a DomainBed sweep's results.jsonl files, marked as imported."""
    from mdsdi.commands.import_domainbed import study_of_sweep
    from mdsdi.reporting.standalone import publish

    print(publish(study_of_sweep(sweep, selection), out, "import-domainbed"))
