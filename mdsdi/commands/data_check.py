"""What a dataset holds and what is wrong with it, without storing it."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from mdsdi.data.recipe import recipe_for
from mdsdi.data.sources import open_source
from mdsdi.data.survey import Survey
from mdsdi.spec.config import Config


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


def check_dataset(config: Config, name: str) -> Findings:
    recipe = recipe_for(config, name)
    with tempfile.TemporaryDirectory() as work:
        survey = Survey(recipe, open_source(recipe, Path(work, name)))
        for _ in survey.sound_examples():
            pass
    classes = survey.classes
    return Findings(
        classes=classes,
        counts={name: {label: survey.counts[name][label] for label in classes} for name in survey.domains.values()},
        errors=survey.errors(),
        advice=survey.advice(),
        warnings=survey.departures() + survey.observations(most=None),
    )
