"""Scoring a saved model on labelled images."""

import io
import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from mdsdi.data.digits import SWAPPED, as_picture
from mdsdi.data.example import NO_SITE, Example, Source
from mdsdi.data.folder import tidy
from mdsdi.data.names import one_name_each, refuse_near_misses
from mdsdi.data.recipe import Recipe, recipe_for
from mdsdi.data.sources import open_source
from mdsdi.errors import UserError, listed, warn
from mdsdi.evaluation import page
from mdsdi.evaluation.assessment import Assessment, assess
from mdsdi.evaluation.prediction import load_classifier
from mdsdi.evaluation.reading import set_reading
from mdsdi.pages.results import ResultTable, result_table
from mdsdi.spec.catalogue import domain_id
from mdsdi.spec.command_line import Changes, Place, optional_path, settings_with_source
from mdsdi.spec.config import parse_without_methods
from mdsdi.spec.paths import user_path
from mdsdi.util.outputs import Outputs

OUTPUTS = ("report.html", "predictions.csv", "metrics.json")


def evaluate(
    model: Place,
    data: Place,
    out: Place | None = None,
    *,
    settings: Changes = None,
    params: Place | None = None,
    method_file: Place | None = None,
    quiet: bool = False,
) -> ResultTable:
    """Score a model on labelled images. Returns a row for each domain and one, "(all)", for them pooled.

    `out` gets a page with a gallery of mistakes, each image's logits, and the scores. Unless `quiet`, whatever was
    left out of them is also a warning.
    """
    out = optional_path(out)
    if out:
        Outputs(out, "evaluate", [data]).check(OUTPUTS)
    values, name = settings_with_source(data, params, settings)
    recipe = recipe_for(parse_without_methods(values), name)
    classifier = load_classifier(Path(model), optional_path(method_file))
    classifier.reads_as_published = not recipe.own
    window_notes = set_reading(classifier, recipe.max_megapixels, recipe.own)
    with tempfile.TemporaryDirectory() as work:
        source = _with_site_named(open_source(recipe, Path(work, name)), recipe)
        examples = _as_pictures(source) if recipe.digits else source.examples
        found = assess(classifier, examples, source.total, with_heat=out is not None)
    if recipe.own and not recipe.own.exact_names:
        _unify_sites(found, recipe.section)
        refuse_near_misses(found.unseen, classifier.classes, recipe.section)
    found.notes += source.notes + source.remarks + window_notes
    if trained_on := [domain for domain in sorted(set(found.domains)) if domain_id(domain) in classifier.card.sources]:
        found.notes.append(f"The model trained on domains named {listed(trained_on)}, so those are no new sites.")
    summary: dict[str, Any] = found.as_json() | {"skip_unreadable": recipe.skip_unreadable}
    if out:
        contents = (
            page.as_page(found, summary),
            page.as_csv(found),
            json.dumps(summary, indent=1) + "\n",
        )
        Outputs(out, "evaluate").write(dict(zip(OUTPUTS, contents, strict=True)))
    if not quiet:
        for remark in page.remarks(found, summary):
            warn(remark)
    where = f"The report is {out / 'report.html'}." if out else "--out DIR adds a gallery of mistakes, and the logits."
    rows = summary["domains"] | {"(all)": found.measures()}
    return result_table(rows, "domain", summary, f"{page.as_text(found, summary)}\n\n{where}")


def _unify_sites(found: Assessment, section: str) -> None:
    renaming = one_name_each({site: Counter({"": count}) for site, count in Counter(found.domains).items()}, section)
    if renaming.errors:
        raise UserError(renaming.errors[0])
    found.domains = [renaming.site(name) for name in found.domains]
    found.notes += renaming.notes(most=3)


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
