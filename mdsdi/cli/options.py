"""Options that several commands take."""

from pathlib import Path
from typing import Annotated, Any

import typer

from mdsdi.util.errors import UserError

Assignments = Annotated[
    list[str] | None, typer.Option("--set", "-S", metavar="KEY=VALUE", help="Change a value of params.yaml.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Model = Annotated[Path, typer.Argument(metavar="MODEL", help="A trained run's folder.")]
MethodFile = Annotated[
    Path | None, typer.Option(metavar="FILE.py", help="The code of your own method, if it used one.")
]
MaxError = Annotated[
    float | None,
    typer.Option(metavar="PERCENT", help="Mark answers as unsure, so that at most this share of the others is wrong."),
]
Params = Annotated[
    Path | None, typer.Option(metavar="FILE.yaml", help="Start from this params.yaml, not the defaults.")
]
SOURCE_HELP = "A <domain>/<class>/<image> folder or archive, a manifest, hub:OWNER/NAME, or a dataset's name."


def comma_separated(text: str | None) -> list[str] | None:
    return None if text is None else [item.strip() for item in text.split(",") if item.strip()]


def seed_numbers(text: str | None) -> list[int]:
    try:
        return [int(seed) for seed in comma_separated(text) or []]
    except ValueError:
        raise UserError(f"--seeds is '{text}'. Give whole numbers, such as 0,1,2.") from None


def settings_with_source(source: str, params: Path | None, assignments: list[str] | None) -> tuple[dict[str, Any], str]:
    from mdsdi.commands import configuration

    return configuration.settings_with_source(source, params, assignments)
