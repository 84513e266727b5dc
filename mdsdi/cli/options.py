"""Options that several commands take."""

from pathlib import Path
from typing import Annotated, Any

import typer

from mdsdi.util.errors import UserError

Assignments = Annotated[
    list[str] | None, typer.Option("--set", "-S", metavar="KEY=VALUE", help="Change a value of params.yaml.")
]
SOURCE_HELP = "A <domain>/<class>/<image> folder or archive, a manifest, hub:OWNER/NAME, or a dataset's name."
OWN_NAME = "data"


def comma_separated(text: str | None) -> list[str] | None:
    return None if text is None else [item.strip() for item in text.split(",") if item.strip()]


def settings_with_source(source: str, params: Path | None, assignments: list[str] | None) -> tuple[dict[str, Any], str]:
    """The settings of a command that needs no project, and the name that `source` has in them."""
    from mdsdi.data.hub import HUB_PREFIX
    from mdsdi.spec.catalogue import CATALOGUE
    from mdsdi.spec.config import merged
    from mdsdi.spec.params_file import overridden, read_values

    values = read_values(params) if params else {}
    if not source:
        raise UserError(f"The data's name is empty. Give: {SOURCE_HELP}")
    name = source
    if source not in (values.get("own_datasets") or {}) and (source not in CATALOGUE or Path(source).exists()):
        place = source if source.startswith(HUB_PREFIX) else str(Path(source).expanduser().absolute())
        name, values = OWN_NAME, merged(values, {"own_datasets": {OWN_NAME: {"source": place}}})
    return overridden(values, assignments or []), name
