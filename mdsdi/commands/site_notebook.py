"""`mdsdi.inspect`, `mdsdi.adapt`, `mdsdi.audit` and `mdsdi.embed`: the commands, with tables for results."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd


Place = str | Path
Settings = Mapping[str, Any] | None


def _path(place: Place | None) -> Path | None:
    return None if place is None else Path(place)


def _paths(given: Place | Sequence[Place]) -> list[Path]:
    return [Path(given)] if isinstance(given, str | Path) else [Path(place) for place in given]


def _text(place: Place | None) -> str | None:
    return None if place is None else str(place)


def inspect(
    model: Place,
    images: Place | Sequence[Place],
    out: Place | None = None,
    *,
    pick: int = 0,
    sources: Place | None = None,
    settings: Settings = None,
    params: Place | None = None,
    method_file: Place | None = None,
) -> "pd.DataFrame":
    """As `mdsdi inspect`. Returns a row for each image; `attrs` holds what --json prints."""
    import pandas as pd

    from mdsdi.commands import inspect as command
    from mdsdi.reporting.inspection_report import image_rows

    found = command.inspect(
        Path(model), _paths(images), _path(out), pick, _text(sources), _path(method_file), settings, _path(params)
    )
    frame = pd.DataFrame(image_rows(found)).set_index("path")
    frame.attrs = found.as_json()
    return frame


def adapt(
    model: Place,
    images: Place | Sequence[Place],
    out: Place,
    *,
    labels: Place | None = None,
    force: bool = False,
    sources: Place | None = None,
    settings: Settings = None,
    params: Place | None = None,
    method_file: Place | None = None,
) -> dict[str, Any]:
    """As `mdsdi adapt`. Returns what --json prints; `mdsdi.load(out)` opens the model."""
    from mdsdi.commands import adapt as command

    done = command.adapt(
        Path(model),
        _paths(images),
        Path(out),
        _path(labels),
        _text(sources),
        force,
        _path(method_file),
        settings,
        _path(params),
    )
    return done.as_json()


def audit(
    data: Place,
    out: Place | None = None,
    *,
    backbone: Place | None = None,
    settings: Settings = None,
    params: Place | None = None,
) -> "pd.DataFrame":
    """As `mdsdi data audit`. Returns a row for each finding."""
    import pandas as pd

    from mdsdi.commands import audit as command
    from mdsdi.reporting.audit_report import COLUMNS

    found = command.audit(str(data), _path(out), str(backbone or ""), settings, _path(params))
    return pd.DataFrame(found.rows(), columns=COLUMNS)


def embed(
    data: Place,
    out: Place | None = None,
    *,
    backbone: Place | None = None,
    settings: Settings = None,
    params: Place | None = None,
) -> "pd.DataFrame":
    """As `mdsdi embed`. Returns a row for each image; `numpy.stack(table.features)` gives the matrix."""
    from mdsdi.commands import embed as command

    return command.embed(str(data), _path(out), str(backbone or ""), settings, _path(params)).to_pandas()
