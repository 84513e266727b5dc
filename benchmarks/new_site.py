"""The figures of docs/new-site.md. Each domain of a folder is the new site in turn, and the others are the sources.

    python -m benchmarks.new_site FOLDER...

The model is the linear probe of `mdsdi compare`. Features come from mdsdi's cache.
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from tabulate import tabulate

from mdsdi.data.stored import NO_GROUP
from mdsdi.errors import friendly_exit
from mdsdi.evaluation.folds import Folds
from mdsdi.methods.shared.linear import LinearHead, unit_length
from mdsdi.new_site.adaptation import UNLABELLED, t3a_head
from mdsdi.new_site.decision import decide
from mdsdi.new_site.findings import doubt_labels
from mdsdi.new_site.inspection import Inspection, inspect_site
from mdsdi.new_site.rehearsal import uneven_rows
from mdsdi.new_site.sample import Sample
from mdsdi.new_site.study import SourceStudy, study_sources
from mdsdi.training.probe_search import ProbeSearch
from mdsdi.util.progress import track
from mdsdi.util.seeds import stream

DRAWS = 10
PICKS = 20
NEW_CLASS_LABELS = 5
POOL_SHARE = 0.8
MAX_ERROR = 5.0
CHANGED_LABELS = 0.02
AUDITED = 0.04
Figures = dict[str, float | str]


def accuracy(head: LinearHead, site: Sample) -> float:
    return 100 * float(np.mean(head.logits(site.features).argmax(1) == site.labels))


def compared(sources: Sample) -> SourceStudy:
    """The probe that `mdsdi compare` would ship, with its statistics."""
    classes = int(sources.labels.max()) + 1
    sites = np.unique(sources.sites, return_inverse=True)[1]
    folds = Folds.by_site(sources.labels, sites, np.full(len(sites), NO_GROUP))
    search = ProbeSearch(sources.features, folds, classes, "accuracy")
    by_fold = search.calibrating_heads()
    heads = {site: by_fold[fold] for site, fold in enumerate(folds.fold_of_site.tolist())}
    class_names = [str(label) for label in range(classes)]
    site_names = [str(site) for site in heads]
    logits = search.held_out_logits(by_fold)
    return study_sources(sources.features, sources.labels, sites, class_names, site_names, logits, search.head(), heads)


def adapted(study: SourceStudy, site: Sample, labelled: Sequence[int] = (), force: bool = False) -> SourceStudy:
    labels = np.full(len(site.labels), UNLABELLED)
    labels[list(labelled)] = site.labels[list(labelled)]
    classes = max(len(study.statistics.head.bias), int(labels.max()) + 1)
    return decide(study, site.features, labels, classes, force).study


def gain(study: SourceStudy, site: Sample, force: bool = False) -> float:
    return accuracy(adapted(study, site, force=force).statistics.head, site) - accuracy(study.statistics.head, site)


def inspected(study: SourceStudy, site: Sample, pick: int = 0) -> Inspection:
    logits = study.statistics.head.logits(site.features)
    return inspect_site(study, [""] * logits.shape[1], [""] * len(logits), site.features, logits, pick)


def without_labels(study: SourceStudy, site: Sample) -> Figures:
    head = study.statistics.head
    random = stream("without labels")
    half = random.rand(len(site.labels)) < 0.5
    classes = np.unique(site.labels)
    draws = range(DRAWS)
    return {
        "accuracy": accuracy(head, site),
        "rehearsed gain": study.statistics.findings.rehearsal.as_json()["gain"],
        "gain": gain(study, site),
        "gain, --force": gain(study, site, force=True),
        "gain of T3A": accuracy(t3a_head(head, site.features), site) - accuracy(head, site),
        "gain on the other half": accuracy(adapted(study, site.take(half)).statistics.head, site.take(~half))
        - accuracy(head, site.take(~half)),
        "gain, classes 20 to 1": fmean(gain(study, site.take(uneven_rows(site.labels, random))) for _ in draws),
        "gain, a class absent": fmean(gain(study, site.take(site.labels != label)) for label in classes),
        "gain, 10 images": fmean(gain(study, site.take(random.permutation(len(half))[:10])) for _ in draws),
        "gain, 30 images": fmean(gain(study, site.take(random.permutation(len(half))[:30])) for _ in draws),
    }


def with_labels(study: SourceStudy, site: Sample) -> Figures:
    """Picks are hard images, whose absence flatters the rest. Outside the pool, both meet the same images."""
    scores = defaultdict(list)
    for draw in range(DRAWS):
        order = stream("with labels", draw).permutation(len(site.labels))
        pool, outside = (site.take(rows) for rows in np.split(order, [int(POOL_SHARE * len(order))]))
        for name, rows in (("picked", inspected(study, pool, PICKS).picks), ("random", list(range(PICKS)))):
            head = adapted(study, pool, rows).statistics.head
            rest = pool.take(np.delete(np.arange(len(pool.labels)), rows))
            scores[f"{PICKS} {name} labels, on the rest"].append(accuracy(head, rest))
            scores[f"{PICKS} {name} labels, outside the pool"].append(accuracy(head, outside))
    return {name: fmean(values) for name, values in sorted(scores.items())}


def inspection(study: SourceStudy, site: Sample) -> Figures:
    found = inspected(study, site)
    expected = found.expectation
    true = accuracy(study.statistics.head, site)
    return {
        "shift": found.shift.verdict,
        "expected accuracy": expected.accuracy,
        "its distance from the true one": abs(expected.accuracy - true),
        "its interval": f"{expected.low:.0f} to {expected.high:.0f}",
        "unfamiliar": 100 * float(found.is_unfamiliar.mean()),
    }


def like_the_sources(sources: Sample) -> Figures:
    is_unseen = stream("like the sources").rand(len(sources.labels)) < 0.25
    study = compared(sources.take(~is_unseen))
    sites = [sources.take(is_unseen & (sources.sites == site)) for site in np.unique(sources.sites)]
    alarms = sum(inspected(study, site).shift.is_alarm for site in sites)
    return {
        "gain, unseen images of a source": fmean(gain(study, site) for site in sites),
        "alarms on those": f"{alarms} of {len(sites)}",
    }


def is_answered(study: SourceStudy, site: Sample) -> np.ndarray:
    probabilities = study.calibration.probabilities(study.statistics.head.logits(site.features))
    return probabilities.max(1) >= study.calibration.threshold(MAX_ERROR).confidence


def abstention(study: SourceStudy, site: Sample, name: str) -> Figures:
    kept = is_answered(study, site)
    error = 100 - accuracy(study.statistics.head, site.take(kept)) if kept.any() else "none kept"
    return {f"{name}: kept": 100 * float(kept.mean()), f"{name}: error": error}


def unknown_class(sources: Sample, site: Sample) -> Figures:
    """Each class in turn is taken out of the sources, and then taught with a few labels."""
    taught = []
    overall = []
    answered = []
    unfamiliar = []
    for label in np.unique(site.labels):
        known = sources.take(sources.labels != label)
        study = compared(known._replace(labels=known.labels - (known.labels > label)))
        strangers = site.take(site.labels == label)
        answered += is_answered(study, strangers).tolist()
        unfamiliar += inspected(study, strangers).is_unfamiliar.tolist()
        last = sources.labels.max()
        renamed = site._replace(labels=np.where(site.labels == label, last, site.labels - (site.labels > label)))
        rows = np.flatnonzero(site.labels == label)
        head = adapted(study, renamed, rows[:NEW_CLASS_LABELS].tolist()).statistics.head
        taught.append(accuracy(head, renamed.take(rows[NEW_CLASS_LABELS:])))
        overall.append(accuracy(head, renamed.take(site.labels != label)))
    return {
        "unknown class: got through": 100 * fmean(answered),
        "unknown class: unfamiliar": 100 * fmean(unfamiliar),
        f"its recall after {NEW_CLASS_LABELS} labels": fmean(taught),
        "the other classes then": fmean(overall),
    }


def new_site(sources: Sample, site: Sample) -> Figures:
    study = compared(sources)
    return {
        **without_labels(study, site),
        **like_the_sources(sources),
        **with_labels(study, site),
        **inspection(study, site),
        **abstention(study, site, f"--max-error {MAX_ERROR:g}"),
        **abstention(adapted(study, site), site, "the same, adapted"),
        **unknown_class(sources, site),
    }


def changed_labels_found(sample: Sample) -> float:
    """Of labels changed at random, the percentage at the top of the audit's ranking."""
    count = len(sample.labels)
    classes = sample.labels.max() + 1
    found = []
    for draw in range(DRAWS):
        random = stream("changed labels", draw)
        changed = random.permutation(count)[: round(CHANGED_LABELS * count)]
        labels = sample.labels.copy()
        labels[changed] = (labels[changed] + random.randint(1, classes, len(changed))) % classes
        ranking = doubt_labels(sample.features, labels, np.arange(count)).ranking
        found.append(100 * np.isin(changed, ranking[: round(AUDITED * count)]).mean())
    return fmean(found)


def report(sample: Sample, site_names: Sequence[str]) -> str:
    """Accuracies and shares in percent, gains in points."""
    sites = track(range(len(site_names)), "New sites", len(site_names))
    columns = [new_site(sample.take(sample.sites != site), sample.take(sample.sites == site)) for site in sites]
    rows = []
    for name in columns[0]:
        values = [column[name] for column in columns]
        numbers = [value for value in values if isinstance(value, float)]
        cells = [*values, fmean(numbers) if len(numbers) == len(values) else ""]
        rows.append([name, *(f"{cell:.1f}" if isinstance(cell, float) else cell for cell in cells)])
    return (
        f"{tabulate(rows, ['', *site_names, 'mean'], 'github', disable_numparse=True)}\n\n"
        f"With {CHANGED_LABELS:.0%} of the labels changed, {changed_labels_found(sample):.0f}% of those are among the "
        f"audit's first {AUDITED:.0%} of {len(sample.labels):,} images."
    )


def main() -> None:
    from mdsdi.new_site.embed import embed_dataset

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folders", nargs="+", help="each laid out as <domain>/<class>/<image>, with three domains or more"
    )
    parser.add_argument("--backbone", help="in the place of DINOv2-small")
    parser.add_argument("--embedding", default="float32", help="as `frozen.embedding`")
    arguments = parser.parse_args()
    for folder in arguments.folders:
        dataset, _, features = embed_dataset(
            folder, arguments.backbone, {"frozen.embedding": arguments.embedding}, None
        )
        sample = Sample(unit_length(features), dataset.labels, dataset.domains)
        print(f"{folder}\n\n{report(sample, list(dataset.info.domains.values()))}\n")


if __name__ == "__main__":
    with friendly_exit():
        main()
