"""A saved model on labelled images that it has never seen, such as a new site's."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image

from mdsdi.data.doubts import Doubts
from mdsdi.data.example import Example
from mdsdi.data.images import UnreadableImageError, decode
from mdsdi.data.spelling import outline, spelling
from mdsdi.evaluation import metrics
from mdsdi.evaluation.prediction import Classifier
from mdsdi.util.errors import UserError, listed
from mdsdi.util.progress import Bars

CHUNK = 64
PREVIEW = 64
GALLERY_SIZE = 24
THUMBNAIL = (160, 160)


@dataclass
class Assessment:
    """One entry for each scored image. `unseen` counts the images of classes that the model lacks, which are not.

    `mistakes` are the most confident ones: their row, and a thumbnail. With `may_skip`, the user accepts
    that `unreadable` images are left out.
    """

    classes: list[str]
    names: list[str] = field(default_factory=list)
    domains: list[str] = field(default_factory=list)
    labels: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    logits: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    unseen: Counter[str] = field(default_factory=Counter)
    unreadable: list[str] = field(default_factory=list)
    may_skip: bool = False
    notes: list[str] = field(default_factory=list)
    mistakes: list[tuple[int, Image.Image]] = field(default_factory=list)

    @property
    def probabilities(self) -> np.ndarray:
        return torch.from_numpy(self.logits).double().softmax(1).numpy()

    def measures(self, domain: str | None = None) -> dict[str, Any]:
        """In percent, but for AUROC. Over all images pooled, or over one domain's."""
        rows = np.flatnonzero([domain in (None, name) for name in self.domains])
        labels = self.labels[rows]
        probabilities = self.probabilities[rows]
        predictions = probabilities.argmax(1)
        return {
            "images": len(rows),
            "accuracy": 100 * float(np.mean(labels == predictions)),
            "balanced_accuracy": metrics.balanced_accuracy(labels, predictions),
            "macro_f1": metrics.macro_f1(labels, predictions),
            "auroc": _auroc(labels, probabilities),
            "calibration_error": metrics.calibration_error(labels, probabilities),
        }

    def as_json(self) -> dict[str, Any]:
        count = len(self.classes)
        confusion = np.bincount(self.labels * count + self.logits.argmax(1), minlength=count**2).reshape(count, count)
        domains = {name: self.measures(name) for name in sorted(set(self.domains))}
        per_class = {
            name: {
                "images": int(actual),
                "recall": 100 * int(right) / int(actual) if actual else None,
                "precision": 100 * int(right) / int(predicted) if predicted else None,
            }
            for name, right, actual, predicted in zip(
                self.classes, confusion.diagonal(), confusion.sum(1), confusion.sum(0), strict=True
            )
        }
        return {
            "format": "mdsdi-evaluation",
            "version": 1,
            **self.measures(),
            "worst_domain": min(domains, key=lambda name: domains[name]["accuracy"]),
            "domains": domains,
            "classes": per_class,
            "confusion": confusion.tolist(),
            "unseen_classes": dict(sorted(self.unseen.items())),
            "unreadable": self.unreadable,
            "notes": self.notes,
        }


def _auroc(labels: np.ndarray, probabilities: np.ndarray) -> float | None:
    """Each class that occurs against the rest, averaged. None where only one occurs."""
    from sklearn.metrics import roc_auc_score

    present = np.unique(labels)
    if len(present) < 2:
        return None
    return float(np.mean([roc_auc_score(labels == label, probabilities[:, label]) for label in present]))


def class_numbers(classes: list[str]) -> Callable[[str], int | None]:
    """Finds a label among a model's classes as training does: as it is, or else in another spelling."""
    exact = {name: number for number, name in enumerate(classes)}
    spelt = {spelling(name): number for number, name in enumerate(classes)}
    return lambda label: exact.get(label, spelt.get(spelling(label)))


def assess(classifier: Classifier, examples: Iterable[Example], total: int | None = None) -> Assessment:
    """Images are read a few at a time."""
    found = Assessment(classifier.classes)
    number_of = class_numbers(classifier.classes)
    doubts = Doubts()
    labels: list[int] = []
    logits: list[np.ndarray] = []
    wrong: list[tuple[float, int, Example]] = []
    with Bars() as bars:
        for chunk in _by_domain(examples, whole=classifier.method.reads_whole_batch):
            known = []
            for example in chunk:
                label = number_of(example.label)
                if label is None:
                    found.unseen[example.label] += 1
                else:
                    known.append((example, label))
            outputs, problems = classifier.logits([example.image for example, _ in known], progress=False)
            for position, ((example, label), row) in enumerate(zip(known, outputs, strict=True)):
                if position in problems:
                    found.unreadable.append(f"{example.name} {problems[position]}")
                    continue
                doubts.look(example.name, decode(example.read(), PREVIEW, intensity=classifier.preprocessing.intensity))
                if int(row.argmax()) != label:
                    wrong.append((-float(row.double().softmax(0).max()), len(labels), example))
                found.names.append(example.name)
                found.domains.append(example.domain)
                labels.append(label)
                logits.append(row.float().numpy())
            wrong = sorted(wrong)[:GALLERY_SIZE]
            bars.show("Evaluating", len(labels) + found.unseen.total() + len(found.unreadable), total)
    found.notes = doubts.notes() + _near_misses(found.unseen, classifier.classes)
    if not labels:
        first = f", such as: {found.unreadable[0]}" if found.unreadable else ""
        cause = (
            f"No image could be scored. The model knows {listed(classifier.classes)}; the data has "
            f"{listed(found.unseen) or 'no other class'}, and {len(found.unreadable)} unreadable image(s){first}."
        )
        raise UserError(" ".join([cause, *found.notes]))
    found.labels = np.array(labels)
    found.logits = np.stack(logits)
    found.mistakes = [(row, _thumbnail(classifier, example)) for _, row, example in wrong]
    return found


def _near_misses(unseen: Iterable[str], classes: list[str]) -> list[str]:
    known = {outline(name): name for name in classes}
    pairs = [f"{label} like {known[outline(label)]}" for label in sorted(unseen) if outline(label) in known]
    return [f"Labels that look like a class of the model: {listed(pairs)}. If they are, rename them."] if pairs else []


def _by_domain(examples: Iterable[Example], whole: bool) -> Iterator[list[Example]]:
    """A method that reads its whole batch must be given all of a domain, to shuffle."""
    remaining = iter(examples)
    while chunk := list(islice(remaining, None if whole else CHUNK)):
        for domain in dict.fromkeys(example.domain for example in chunk):
            yield [example for example in chunk if example.domain == domain]


def _thumbnail(classifier: Classifier, example: Example) -> Image.Image:
    try:
        picture = classifier.open(example.image)
    except UnreadableImageError:  # it was replaced a moment ago
        picture = Image.new("RGB", THUMBNAIL)
    picture.thumbnail(THUMBNAIL)
    return picture
