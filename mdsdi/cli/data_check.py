import json
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from mdsdi.cli.options import SOURCE_HELP, Assignments, settings_with_source


def check(
    source: Annotated[str, typer.Argument(help=SOURCE_HELP)],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    assignments: Assignments = None,
    params: Annotated[Path | None, typer.Option(help="Take settings and names from this params.yaml.")] = None,
) -> None:
    """Count domains and classes, and list every problem. Exits with 1 if training would be refused."""
    from tabulate import tabulate

    from mdsdi.data.recipe import recipe_for
    from mdsdi.data.sources import open_source
    from mdsdi.data.survey import Survey
    from mdsdi.spec.config import parse_without_methods

    values, name = settings_with_source(source, params, assignments)
    recipe = recipe_for(parse_without_methods(values), name)
    with tempfile.TemporaryDirectory() as work:
        survey = Survey(recipe, open_source(recipe, Path(work, name)))
        for _ in survey.sound_examples():
            pass
    domains, classes = list(survey.domains.values()), survey.classes
    errors, warnings = survey.errors(), survey.departures() + survey.observations(most=None)
    counts = {domain: {label: survey.counts[domain][label] for label in classes} for domain in domains}
    images = sum(sum(row.values()) for row in counts.values())
    if as_json:
        report = {"domains": domains, "classes": classes, "images": images, "counts": counts}
        print(json.dumps({"version": 1, **report, "problems": errors + warnings, "usable": not errors}, indent=1))
    else:
        rows = [[label, *(counts[domain][label] for domain in domains)] for label in classes]
        totals = ["(all)", *(sum(counts[domain].values()) for domain in domains)]
        print(tabulate([*rows, totals], ["class", *domains], disable_numparse=True))
        print(f"\n{images:,} images, {len(domains)} domains, {len(classes)} classes.")
        lines = [f"Error: {error}" for error in errors] + [f"Warning: {warning}" for warning in warnings]
        print("\n".join(lines) or "No problem found.")
    raise typer.Exit(bool(errors))
