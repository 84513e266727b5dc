"""A comparison's table, and what to do about it, in words."""

import math

import numpy as np

from mdsdi.comparison.candidates import Candidate
from mdsdi.comparison.leads import FEWEST_TO_TEST
from mdsdi.comparison.recommendation import Recommendation
from mdsdi.comparison.selection import MARGIN
from mdsdi.comparison.time_budget import Untried
from mdsdi.data.safeguards import is_uneven
from mdsdi.errors import listed, shortened
from mdsdi.linear.folds import FULL_WEIGHT_FROM, MOST_SINGLE_SITES
from mdsdi.linear.stats import COVERAGE, effective_count, spread
from mdsdi.pages.tables import Table, TableCell
from mdsdi.reporting.captions import budget_text

LOST_FROM = 0.4  # the share of a class that is missed at a site
NAMED_WEAKNESSES = 3
MOST_COLUMNS = 8
PARTS = {"sites": "site", "cross-validation": "fold", "clusters": "cluster"}


def metric_name(found: Recommendation) -> str:
    return {"macro_f1": "macro F1"}.get(found.metric, found.metric.replace("_", " "))


def accuracy_table(found: Recommendation) -> Table:
    folds = found.held_out.folds
    by_fold = len(folds.sizes) > MOST_COLUMNS
    titles = (
        [f"fold {fold + 1}" for fold in range(folds.count)]
        if by_fold
        else list(map(shortened, found.held_out.names.values()))
    )
    rows = []
    for candidate, standing in found.choice.standings.items():
        error = spread([folds.average(of_seed) for of_seed in standing.scores], "standard_error")
        values = folds.fold_means(standing.by_site)[0] if by_fold else standing.by_site
        texts = [f"{value:.1f}" for value in values]
        texts.append(f"{found.score_of(candidate):.1f}" + ("" if error is None else f" ± {error:.1f}"))
        names = [TableCell(name, bold=candidate == found.choice.shipped) for name in _names(found, candidate)]
        rows.append([*names, *map(TableCell, texts), TableCell(_against_the_choice(found, candidate))])
    header = ["Method", "Backbone", *titles, "Average", "Against the choice"]
    title = f"Each {PARTS[found.held_out.kind]} held out"
    return Table("comparison", title, _caption(found), header, rows, _notes(found), labels=2)


def _names(found: Recommendation, candidate: Candidate) -> tuple[str, str]:
    """Two backbones with one short name are both named in full."""
    namesakes = {other.backbone for other in found.choice.standings if other.backbone_name == candidate.backbone_name}
    return candidate.method, candidate.backbone_name if len(namesakes) == 1 else candidate.encoder.full_name


def _against_the_choice(found: Recommendation, candidate: Candidate) -> str:
    lead = found.lead_over(candidate)
    if lead is None:
        return "chosen"
    if not (lead.ahead or lead.behind):
        return "equal"
    if lead.difference > 0:
        where = f"behind in {lead.ahead} of {lead.pairs}"
    else:
        where = f"ahead in {lead.behind} of {lead.pairs}"
    return f"{-lead.difference:+z.1f}, {where}{', beyond noise' if lead.beyond_noise else ''}"


def _caption(found: Recommendation) -> str:
    images = len(found.held_out.folds.labels)
    name = metric_name(found)
    caption = f"{name[0].upper()}{name[1:]} (%) on each {PARTS[found.held_out.kind]} held out, of {images:,} images."
    if found.speeds:
        caption += " Linear heads are solved on all the other images."
    budgets: dict[str, list[str]] = {}
    seeds = []
    for method, sites in found.runs.by_method.items():
        runs = next(iter(sites.values()))
        seeds = [run.spec.seed for run in runs]
        budgets.setdefault(budget_text(runs[0].spec), []).append(method)
    for budget, methods in budgets.items():
        caption += f" {listed(methods, None)}: {budget}."
    if budgets:
        caption += f" Their checkpoints are chosen by source validation. Seeds: {listed(seeds)}"
        caption += "; ± is their standard error." if len(seeds) > 1 else "."
    return caption


def _notes(found: Recommendation) -> list[str]:
    notes = [
        f"{encoder}: {speed.weights / 1e6:,.0f} million weights, {1000 * speed.seconds_an_image:,.0f} ms an "
        f"image on this machine in {found.embeddings.get(encoder, 'float32')}."
        for encoder, speed in found.speeds.items()
    ]
    if found.seconds_an_image:
        notes.append(f"The model takes {1000 * found.seconds_an_image:,.0f} ms an image on this machine's CPU.")
    folds = found.held_out.folds
    if len(folds.sizes) > MOST_SINGLE_SITES:
        notes.append(f"The {len(folds.sizes)} {PARTS[found.held_out.kind]}s are held out in {folds.count} folds.")
    sizes = zip(found.held_out.names.values(), folds.sizes, strict=True)
    small = [f"{name} ({size})" for name, size in sizes if size < FULL_WEIGHT_FROM]
    if small and found.held_out.kind != "cross-validation":
        notes.append(f"Under {FULL_WEIGHT_FROM} images, so weighed by their number: {listed(small, 5)}.")
    if found.diverged:
        notes.append(f"Left out, for a run diverged: {listed(found.diverged)}.")
    return notes + found.runs.info.notes


def advice(found: Recommendation) -> list[str]:
    """The conclusions, a paragraph each."""
    paragraphs = []
    if found.flaws:
        paragraphs += [" ".join(["This model is not usable as it is.", *found.flaws]), _what_to_try(found)]
    paragraphs += [_verdict(found), _expectation(found), _imbalance(found)]
    if not found.flaws and found.untried:
        paragraphs.append(f"To look further, {_more_minutes(found.untried)}.")
    lost = [weakness for weakness in found.weaknesses if weakness.share_missed >= LOST_FROM]
    paragraphs.append(" ".join(map(str, lost[:NAMED_WEAKNESSES])))
    paragraphs.append(" ".join(found.remarks))
    return [paragraph for paragraph in paragraphs if paragraph]


def _what_to_try(found: Recommendation) -> str:
    steps = []
    if found.untried:
        steps.append(_more_minutes(found.untried))
    if found.speeds:
        steps.append("name a backbone that was made for your field, with `--backbones OWNER/MODEL`")
        steps.append("on a GPU, add `--fine-tune`")
    steps.append("look for wrong labels, with `mdsdi data audit DATA`")
    steps.append("label some images of the new site, and give them to `mdsdi adapt --labels`")
    return f"What to try next: {'; '.join(steps)}."


def _more_minutes(untried: Untried) -> str:
    return f"add `--minutes {math.ceil(untried.minutes)}`, which also tries {untried.candidate}"


def _verdict(found: Recommendation) -> str:
    choice = found.choice
    opening = f"The model is {choice.shipped}:" if found.flaws else f"Use {choice.shipped}:"
    if len(choice.standings) == 1:
        return f"{opening} it is the only method that ran."
    best = max(choice.standings, key=lambda candidate: round(found.score_of(candidate), 9))
    gap = found.score_of(best) - found.score_of(choice.shipped)
    if members := choice.shipped.members:
        reason = f"{'; '.join(map(str, members))}. They came near the best, and an ensemble is safer than a choice."
    elif choice.shipped != choice.baseline and not choice.leads[choice.shipped, choice.baseline].beyond_noise:
        reason = "no other comes near it."
    elif choice.shipped != choice.baseline:
        reason = f"it is the simplest that beats {choice.baseline} beyond noise, and that no other beats."
    elif gap < 1e-9:
        reason = "none has a better held-out average."
    elif best.method in found.runs.by_method:
        reason = f"{best} averages {gap:.1f} more, but has no lead beyond noise, and is less simple."
    else:
        reason = f"{best} averages {gap:.1f} more, and within {MARGIN} the simpler one stands."
    weights = found.held_out.folds.fold_means(choice.new_site.by_site)[1]
    if round(effective_count(weights)) < FEWEST_TO_TEST:
        reason += f" No lead can be tested, for that takes {FEWEST_TO_TEST} {PARTS[found.held_out.kind]}s of like size."
    return f"{opening} {reason}"


def _expectation(found: Recommendation) -> str:
    forecast = found.forecast
    expected = f"about {forecast.score:.1f}% {metric_name(found)} ({forecast.low:.1f} to {forecast.high:.1f})"
    if found.held_out.kind == "cross-validation":
        return (
            f"The images name no site, so this is cross-validation, and it measures no shift. On a like number of "
            f"images from the same source expect {expected}; elsewhere it may be far less. Sort the images into "
            "<site>/<class>/, or let `--clusters 4` make stand-in sites."
        )
    interval = f"The interval is for {COVERAGE:.0%} of"
    nested = "was scored by what the others chose without it."
    if found.held_out.kind == "clusters":
        return (
            f"These are stand-in sites: clusters of the features, which need not resemble any real shift. On another "
            f"such cluster expect {expected}. {interval} them. Each {nested}"
        )
    by_site = found.choice.new_site.by_site
    if forecast.says_nothing:
        return (
            f"There is no forecast for a new site, for that takes {FEWEST_TO_TEST} sites of like size. Yours gave "
            f"{by_site.min():.1f} to {by_site.max():.1f}. To measure the model there, label 30 random images: "
            "`mdsdi inspect MODEL IMAGES --random 30`."
        )
    return (
        f"On a new site expect {expected}; your {len(by_site)} sites gave {by_site.min():.1f} to {by_site.max():.1f}. "
        f"{interval} new sites, if they differ from yours as yours do from each other. Each site {nested}"
    )


def _imbalance(found: Recommendation) -> str:
    counts = np.bincount(found.held_out.folds.labels)
    if found.balanced_accuracy is None or not is_uneven(counts):
        return ""
    commonest = shortened(found.runs.info.classes[counts.argmax()])
    text = (
        f"The classes are uneven: always answering '{commonest}' has an accuracy of "
        f"{100 * counts.max() / counts.sum():.1f}%. This model's balanced accuracy, in which each class counts alike, "
        f"is {found.balanced_accuracy:.1f}%."
    )
    if found.metric == "accuracy":
        text += " To rank, train and forecast by that, add `-S training.select_by=balanced_accuracy`."
    return text
