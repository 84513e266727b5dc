"""Scoring a saved model on labelled images."""

import io
import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from mdsdi.commands.configuration import Changes, settings_with_source
from mdsdi.data.digits import SWAPPED
from mdsdi.data.example import NO_SITE, Example, Source
from mdsdi.data.folder import tidy
from mdsdi.data.mnist import SIDE
from mdsdi.data.recipe import Recipe, recipe_for
from mdsdi.data.sources import open_source
from mdsdi.evaluation.assessment import Assessment, assess
from mdsdi.evaluation.prediction import load_classifier
from mdsdi.reporting import site_report
from mdsdi.spec.catalogue import domain_id
from mdsdi.spec.config import parse_without_methods
from mdsdi.spec.paths import user_path
from mdsdi.util.errors import listed
from mdsdi.util.outputs import check_outputs, write_outputs

OUTPUTS = ("report.html", "predictions.csv", "metrics.json")


def evaluate(
    model: Path,
    data: str,
    out: Path | None = None,
    changes: Changes = None,
    params: Path | None = None,
    method_file: Path | None = None,
) -> Assessment:
    """`mdsdi evaluate`. `out` gets a page with a gallery of mistakes, each image's logits, and the scores."""
    if out:
        check_outputs(out, OUTPUTS)
    values, name = settings_with_source(data, params, changes)
    recipe, classifier = recipe_for(parse_without_methods(values), name), load_classifier(model, method_file)
    classifier.max_megapixels = recipe.max_megapixels
    with tempfile.TemporaryDirectory() as work:
        source = _with_site_named(open_source(recipe, Path(work, name)), recipe)
        found = assess(classifier, _as_pictures(source) if recipe.digits else source.examples, source.total)
    found.notes += source.notes
    found.may_skip = recipe.skip_unreadable
    if trained_on := [domain for domain in sorted(set(found.domains)) if domain_id(domain) in classifier.card.sources]:
        found.notes.append(f"The model trained on domains named {listed(trained_on)}, so those are no new sites.")
    if out:
        summary = found.as_json()
        contents = (
            site_report.as_page(found, summary),
            site_report.as_csv(found),
            json.dumps(summary, indent=1) + "\n",
        )
        write_outputs(out, dict(zip(OUTPUTS, contents, strict=True)))
    return found


def _with_site_named(source: Source, recipe: Recipe) -> Source:
    """Images that name no site are reported under the name of their folder or file."""
    if not recipe.own or not isinstance(source.examples, list):
        return source
    if any(example.domain != NO_SITE for example in source.examples):
        return source
    site = tidy(user_path(recipe.own.source).resolve().name)
    return replace(source, examples=[example._replace(domain=site) for example in source.examples])


def _as_pictures(source: Source) -> Iterator[Example]:
    """Digits are raw channels, where a classifier takes files."""
    for example in (example for example in source.examples if example.domain != SWAPPED):
        channels = list(np.frombuffer(example.read(), np.uint8).reshape(-1, SIDE, SIDE))
        rgb = channels * 3 if len(channels) == 1 else [*channels, np.zeros_like(channels[0])][:3]
        Image.fromarray(np.stack(rgb, -1)).save(file := io.BytesIO(), "BMP")
        yield example._replace(image=file.getvalue())
