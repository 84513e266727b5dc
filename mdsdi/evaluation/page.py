"""An assessment as text, as a page and as a table of predictions."""

import csv
import io
from typing import Any

from tabulate import tabulate

from mdsdi.errors import listed
from mdsdi.evaluation.assessment import THUMBNAIL, Assessment
from mdsdi.linear.stats import COVERAGE
from mdsdi.pages.escaping import csv_text
from mdsdi.pages.html import Section, Tile, page
from mdsdi.pages.tables import Table, TableCell

MEASURES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced",
    "macro_f1": "Macro-F1",
    "auroc": "AUROC",
    "calibration_error": "Calibration error",
}
MOST_CLASSES_IN_A_TERMINAL = 20
MISTAKES_IN_A_TERMINAL = 5


def _number(value: float | None, digits: int = 1) -> str:
    return "n/a" if value is None else f"{value:.{digits}f}"


def _score(measures: dict[str, Any], key: str, intervals: dict[str, list[float]]) -> str:
    text = _number(measures[key], 3 if key == "auroc" else 1)
    return "{} ({:.0f} to {:.0f})".format(text, *intervals[key]) if key in intervals else text


def _table(title: str, caption: str, header: list[str], rows: list[list[str]]) -> Table:
    return Table(title, title, caption, header, [list(map(TableCell, row)) for row in rows])


def _tables(summary: dict[str, Any]) -> list[Table]:
    if not summary["images"]:
        return []
    scopes = list(summary["domains"].items())
    if len(scopes) > 1:
        scopes.append(("(all)", summary))
    classes = summary["classes"]
    return [
        _table(
            "Scores",
            "In percent, but for AUROC. The calibration error is the mean gap between confidence and accuracy. "
            f"The intervals are for {COVERAGE:.0%} of other draws from the same site, by group where there are groups.",
            ["Domain", "Images", *MEASURES.values()],
            [
                [name, f"{of['images']:,}", *(_score(of, key, summary["intervals"][name]) for key in MEASURES)]
                for name, of in scopes
            ],
        ),
        _table(
            "Each class",
            "In percent.",
            ["Class", "Images", "Recall", "Precision"],
            [
                [name, f"{of['images']:,}", _number(of["recall"]), _number(of["precision"])]
                for name, of in classes.items()
            ],
        ),
        _table(
            "Confusion",
            "A row is the true class, and a column the predicted one.",
            ["True class", *classes],
            [[name, *map(str, row)] for name, row in zip(classes, summary["confusion"], strict=True)],
        ),
    ]


def remarks(found: Assessment, summary: dict[str, Any]) -> list[str]:
    lines = list(found.notes)
    if len(summary["domains"]) > 1:
        worst = summary["worst_domain"]
        lines.insert(0, f"The worst domain is {worst}, at {summary['domains'][worst]['accuracy']:.1f}%.")
    if found.trained_on:
        apart = summary["trained_on"]
        line = (
            f"The model trained on {apart['images']:,} of these images or on copies of them, so they are scored apart, "
            f"at {apart['accuracy']:.1f}%: {listed((name for name, _ in found.trained_on), 3)}."
        )
        lines.insert(0, line if summary["images"] else f"{line} No other is left; give it images that it has not seen.")
    if unseen := found.unseen.total():
        overall = (summary["accuracy"] or 0) * summary["images"] / (summary["images"] + unseen)
        lines.append(
            f"The model never saw {listed(f'{name} ({count:,})' for name, count in sorted(found.unseen.items()))}. "
            f"Those {unseen:,} image(s) are not scored; as errors they would make the accuracy {overall:.1f}%."
        )
    if found.unreadable:
        lines.append(f"{len(found.unreadable):,} unreadable image(s) are not scored: {listed(found.unreadable, 3)}.")
    return lines


def _mistakes(found: Assessment) -> list[str]:
    probabilities = found.probabilities
    return [
        f"{found.names[row]}: {found.classes[found.labels[row]]}, taken for "
        f"{found.classes[probabilities[row].argmax()]} ({probabilities[row].max():.0%})"
        for row, _ in found.mistakes
    ]


def as_text(found: Assessment, summary: dict[str, Any]) -> str:
    tables = _tables(summary)[: 3 if len(found.classes) <= MOST_CLASSES_IN_A_TERMINAL else 2]
    parts = [
        tabulate(
            [[cell.text for cell in row] for row in table.rows],
            table.header,
            disable_numparse=True,
            colalign=["left"] + ["right"] * (len(table.header) - 1),
        )
        for table in tables
    ]
    if found.mistakes:
        parts.append("\n  ".join(["The most confident mistakes:", *_mistakes(found)[:MISTAKES_IN_A_TERMINAL]]))
    return "\n\n".join(parts + remarks(found, summary))


def as_page(found: Assessment, summary: dict[str, Any]) -> str:
    tiles = []
    for (row, picture), caption in zip(found.mistakes, _mistakes(found), strict=True):
        tiles += [Tile(picture, caption), *(Tile(*pair) for pair in found.heat.get(row, []))]
    sections = [Section("The most confident mistakes", [("", tiles)])] if tiles else []
    return page("Evaluation", remarks(found, summary), sections, max(THUMBNAIL), _tables(summary))


def as_csv(found: Assessment) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["path", "domain", "label", "predicted", *(f"logit({name})" for name in found.classes)])
    for name, domain, label, logits in zip(found.names, found.domains, found.labels, found.logits, strict=True):
        names = (name, domain, found.classes[label], found.classes[logits.argmax()])
        writer.writerow([*map(csv_text, names), *(f"{value:.9g}" for value in logits)])
    return text.getvalue()
