"""A dataset's classes and sites, once their spellings are made one."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from mdsdi.data.spelling import letters_in_both_cases, look_alikes, outline, spelling, usual_names
from mdsdi.spec.data_config import to_type
from mdsdi.util.errors import UserError, listed


@dataclass(frozen=True)
class Renaming:
    """Each maps the rarer spellings of a name to the usual one. Any of `errors` stops training."""

    classes: dict[str, str]
    sites: dict[str, str]
    errors: list[str]

    def label(self, name: str) -> str:
        return self.classes.get(name, name)

    def site(self, name: str) -> str:
        return self.sites.get(name, name)

    def notes(self, most: int | None) -> list[str]:
        return [
            f"Spellings taken as one {kind}: "
            f"{listed((f'{other} = {name}' for other, name in sorted(usual.items())), most)}."
            for kind, usual in (("class", self.classes), ("site", self.sites))
            if usual
        ]


def one_name_each(counts: dict[str, Counter[str]], section: str) -> Renaming:
    """`counts` is by site, and then by label."""
    sites = usual_names({site: labels.total() for site, labels in counts.items()})
    totals = sum(counts.values(), Counter[str]())
    classes = usual_names(totals)
    letters = {spelling(alike[0]): alike for labels in counts.values() for alike in letters_in_both_cases(labels)}
    unclear = {
        "classes": [*letters.values(), *look_alikes(sorted(totals.keys() - classes.keys()))],
        "sites": look_alikes(sorted(counts.keys() - sites.keys())),
    }
    errors = [
        f"These {kind} may be one, or not: {listed((' and '.join(alike) for alike in sets), 5)}. If they are one, give "
        f"them one name. If not: {to_type(section, 'exact_names', 'true')}"
        for kind, sets in unclear.items()
        if sets
    ]
    return Renaming(classes, sites, errors)


def refuse_near_misses(labels: Iterable[str], classes: list[str], section: str) -> None:
    """Stop at labels that are none of a model's `classes`, and may be meant as one."""
    known = {outline(name): name for name in classes}
    if pairs := [f"{label} and {known[outline(label)]}" for label in sorted(labels) if outline(label) in known]:
        raise UserError(
            f"These labels may be a class of the model, or not: {listed(pairs, 5)}. If they are, write them as the "
            f"model does. If not: {to_type(section, 'exact_names', 'true')}"
        )
