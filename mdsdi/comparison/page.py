"""A comparison's report: one HTML file, and its text as Markdown."""

import base64
import shlex
from pathlib import Path

import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure

from mdsdi import reporting
from mdsdi.comparison import charts
from mdsdi.comparison.advice import accuracy_table, advice
from mdsdi.comparison.recommendation import Recommendation
from mdsdi.data.stored import StoredDataset
from mdsdi.reporting import formats
from mdsdi.reporting.escaping import markdown_text
from mdsdi.reporting.figures import STYLE, as_png
from mdsdi.reporting.picture_sheet import gallery

TITLE = "Which model to use"
PICTURED_WEAKNESSES = 12


def next_commands(found: Recommendation, model: Path) -> dict[str, str]:
    """Each with what it is for."""
    quoted = shlex.quote(str(model))
    commands = {f"mdsdi predict {quoted} NEW_IMAGES > labels.csv": "label new images"}
    if found.speeds:
        commands[f"mdsdi inspect {quoted} NEW_IMAGES"] = "see whether a new site differs, without labels"
    commands[f"mdsdi export {quoted} --out model.onnx"] = "take the model elsewhere"
    return commands


def markdown(found: Recommendation) -> str:
    return "\n\n".join([f"# {TITLE}", *map(markdown_text, advice(found)), formats.markdown(accuracy_table(found))])


def html(found: Recommendation, dataset: StoredDataset, features: np.ndarray | None, model: Path) -> str:
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        chart = _encoded(charts.candidates_by_site(found))
        site_map = None
        if features is not None and found.held_out.kind != "cross-validation":
            site_map = _encoded(charts.sites_in_feature_space(found.held_out, features))
    mistakes = []
    for weakness in found.weaknesses[:PICTURED_WEAKNESSES]:
        examples = [] if dataset.info.digit_shape else weakness.examples
        mistakes.append((str(weakness), gallery((dataset.picture(row), answer) for row, answer in examples)))
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([Path(__file__).parent, Path(reporting.__file__).parent]),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template("comparison.html.jinja").render(
        title=TITLE,
        paragraphs=advice(found),
        table=accuracy_table(found),
        chart=chart,
        mistakes=mistakes,
        site_map=site_map,
        backbone=found.choice.shipped.backbone_name,
        commands=next_commands(found, model),
    )


def _encoded(figure: Figure) -> str:
    return base64.b64encode(as_png(figure)).decode()
