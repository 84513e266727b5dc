"""Whether to adapt a model and from what, so that it does no harm."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mdsdi.evaluation.calibration import DESCRIBED, calibrate
from mdsdi.methods.shared.linear import LinearHead
from mdsdi.new_site.adaptation import LEAST_IMAGES, UNLABELLED, Geometry, adapted_head, taught_head
from mdsdi.new_site.sample import FOLDS, folds
from mdsdi.new_site.shift import measure_shift
from mdsdi.new_site.study import SourceStudy, Statistics
from mdsdi.util.progress import track

LEAST_LABELS_TO_CALIBRATE = 100
MOST_TAKEN_FOR_NEW = 0.05
LABELLED_SITE = "labelled at a new site"


class Decision(NamedTuple):
    """`study` is that of the model to write. Where `is_changed`, its head takes the place of the model's."""

    study: SourceStudy
    is_changed: bool
    used_unlabelled: bool
    sentences: list[str]


def decide(study: SourceStudy, features: np.ndarray, labels: np.ndarray, classes: int, force: bool = False) -> Decision:
    """`labels` is UNLABELLED for any or all of the site's images. `classes` counts new ones too."""
    statistics = study.statistics
    findings = statistics.findings
    is_labelled = labels != UNLABELLED
    labelled = int(is_labelled.sum())
    unlabelled = len(labels) - labelled
    objection = _objection(statistics, features) if unlabelled else None
    uses_unlabelled = unlabelled > 0 and (force or objection is None)
    sentences = []
    if uses_unlabelled:
        reason = f"That was forced. {objection}" if objection else findings.rehearsal.outcome
        sentences.append(f"Used {unlabelled:,} unlabelled image(s). {reason}")
    elif unlabelled:
        sentences.append(f"Did not use the {unlabelled:,} unlabelled image(s). {objection} --force overrides that.")
    if not (labelled or uses_unlabelled):
        return Decision(study, False, False, sentences)

    geometry = Geometry(statistics.sample, classes) if uses_unlabelled else None

    def fit(known: np.ndarray) -> LinearHead:
        if geometry:
            return adapted_head(geometry, statistics.head, features, known)
        return taught_head(statistics.sample, statistics.head, features, known, classes)

    calibration = findings.head_calibration
    if uses_unlabelled and findings.rehearsal.calibration:
        calibration = findings.rehearsal.calibration
        findings = replace(findings, misses=findings.rehearsal.misses)
    sample = statistics.sample
    if labelled:
        sentences.append(f"Used {labelled:,} labelled image(s).")
        sample = sample.with_site(features[is_labelled], labels[is_labelled])
        findings = replace(findings, sites=[*findings.sites, LABELLED_SITE])
    if labelled >= LEAST_LABELS_TO_CALIBRATE:
        rows = np.flatnonzero(is_labelled)
        logits = np.zeros((labelled, classes), np.float32)
        for is_hidden in track(folds(rows, labels[rows]), "Calibrating", FOLDS):
            known = labels.copy()
            known[rows[is_hidden]] = UNLABELLED
            logits[is_hidden] = fit(known).logits(features[rows[is_hidden]])
        calibration = calibrate(logits, labels[rows], "the site's labels")
        accuracy = 100 * np.mean(logits.argmax(1) == labels[rows])
        sentences.append(f"Cross-validated on those, the adapted model scores {accuracy:.1f}%.")
    sentences.append(f"Its probabilities are calibrated on {calibration.images:,} {DESCRIBED[calibration.basis]}.")
    if 0 < labelled < LEAST_LABELS_TO_CALIBRATE:
        sentences[-1] += f" Calibrating on the new site takes {LEAST_LABELS_TO_CALIBRATE} labels."
    adapted = Statistics(sample, fit(labels), replace(findings, head_calibration=calibration))
    sentences += _confusion_with_new_classes(statistics, adapted.head)
    return Decision(SourceStudy(adapted, calibration), True, uses_unlabelled, sentences)


def _confusion_with_new_classes(before: Statistics, head: LinearHead) -> list[str]:
    """The sources hold no image of a new class, so each that is taken for one is a mistake."""
    share = np.mean(head.logits(before.sample.features).argmax(1) >= len(before.head.bias))
    if share <= MOST_TAKEN_FOR_NEW:
        return []
    return [
        f"CAUTION: {share:.0%} of the sources' images are now taken for a new class. The model's features may not tell "
        "it apart. Label more images, or add the class to the data of `mdsdi compare`."
    ]


def _objection(statistics: Statistics, features: np.ndarray) -> str | None:
    """Why no gain is to be expected from the site's unlabelled images."""
    rehearsal = statistics.findings.rehearsal
    if not rehearsal.helps:
        return rehearsal.outcome
    if len(features) < LEAST_IMAGES:
        return f"They are too few: it takes {LEAST_IMAGES}."
    if measure_shift(statistics.sample, features, statistics.head.logits(features).argmax(1)).verdict == "none":
        return "They look like the model's sources, so there is no shift to adapt to."
    return None
