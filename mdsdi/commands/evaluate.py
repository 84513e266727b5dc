"""Scoring a saved model on labelled images."""

import io
import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from mdsdi.commands.configuration import Changes, settings_with_source
from mdsdi.data.digits import SWAPPED, as_picture
from mdsdi.data.example import NO_SITE, Example, Source
from mdsdi.data.folder import tidy
from mdsdi.data.intensity import chosen_intensity
from mdsdi.data.recipe import Recipe, recipe_for
from mdsdi.data.sources import open_source
from mdsdi.evaluation.assessment import Assessment, assess
from mdsdi.evaluation.prediction import Classifier, load_classifier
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
    recipe = recipe_for(parse_without_methods(values), name)
    classifier = load_classifier(model, method_file)
    classifier.max_megapixels = recipe.max_megapixels
    window_notes = _set_window(classifier, recipe)
    with tempfile.TemporaryDirectory() as work:
        source = _with_site_named(open_source(recipe, Path(work, name)), recipe)
        found = assess(classifier, _as_pictures(source) if recipe.digits else source.examples, source.total)
    found.notes += source.notes + source.remarks + window_notes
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


def _set_window(classifier: Classifier, recipe: Recipe) -> list[str]:
    """Let the data's own `window` replace the model's rule, as for a site on another scale. Returns what to say."""
    trained = classifier.preprocessing.intensity
    chosen = chosen_intensity(recipe.own.window) if recipe.own else None
    if chosen and chosen != trained:
        classifier.preprocessing = replace(classifier.preprocessing, intensity=chosen)
        return [f"Images of more than 8 bits are read {chosen}, which is not the rule that the model trained with."]
    return [f"Images of more than 8 bits are read {trained}, as in training."] if trained else []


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
    for example in source.examples:
        if example.domain != SWAPPED:
            as_picture(example.read()).save(file := io.BytesIO(), "BMP")
            yield example._replace(image=file.getvalue())
