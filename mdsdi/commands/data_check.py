"""What a dataset holds and what is wrong with it, without storing it."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from mdsdi.data.recipe import recipe_for
from mdsdi.data.sources import open_source
from mdsdi.data.survey import Survey
from mdsdi.planning.planner import backbone_section
from mdsdi.reporting.contact_sheet import Sample, contact_sheet
from mdsdi.spec.config import Config
from mdsdi.util.outputs import Outputs

SHEET = "report.html"


@dataclass(frozen=True)
class Findings:
    """`counts` is by domain, then by class. Any of `errors` stops training, and `advice` tells the way on."""

    classes: list[str]
    counts: dict[str, dict[str, int]]
    errors: list[str]
    advice: list[str]
    warnings: list[str]

    @property
    def sizes(self) -> dict[str, int]:
        return {domain: sum(row.values()) for domain, row in self.counts.items()}


def check_dataset(config: Config, name: str, out: Path | None = None, most: int | None = None) -> Findings:
    """`out` gets a contact sheet. A warning names at most `most` examples."""
    if out:
        Outputs(out, "data check").check([SHEET])
    recipe = recipe_for(config, name)
    sample = Sample()
    with tempfile.TemporaryDirectory() as work:
        survey = Survey(recipe, open_source(recipe, Path(work, name)))
        for example, *_ in survey.sound_examples():
            if out:
                sample.offer(example)
        classes = survey.classes
        found = Findings(
            classes=classes,
            counts={site: {label: survey.counts[site][label] for label in classes} for site in survey.domains.values()},
            errors=survey.errors(),
            advice=survey.advice(),
            warnings=survey.notes(most),
        )
        if out:
            Outputs(out, "data check").write({SHEET: contact_sheet(survey, sample, _image_size(config, name))})
    return found


def _image_size(config: Config, name: str) -> int | None:
    """None where the pretrained model brings its own, which is larger than a thumbnail."""
    size: int | None = getattr(config, backbone_section(config, name)).image_size
    return size
