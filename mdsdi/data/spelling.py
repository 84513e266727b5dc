"""When two names of classes or domains are one, and when they only look it."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

_NUMBER = re.compile(r"[+-]?\d+(?:[.,]\d*)?")


def spelling(label: str) -> str:
    """Labels with one spelling are one class: they differ only in case, or in space, `_` and `-`."""
    return re.sub(r"(?<=\w)[ -](?=\w)", "_", label.casefold())


def outline(name: str) -> str:
    """What is left of a name without its case, accents and punctuation, or of a number without its idle zeros."""
    plain = unicodedata.normalize("NFKD", name).casefold()
    if _NUMBER.fullmatch(plain):
        whole, _, decimals = plain.replace(",", ".").lstrip("+").partition(".")
        return f"{whole.lstrip('0')}.{decimals.rstrip('0')}"
    # A mark between two digits counts: 1.5 is not 15.
    return "".join(re.findall(r"[^\W_]|(?<=\d)[\W_](?=\d)", plain)) or name


def look_alikes(names: Iterable[str]) -> list[list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[outline(name)].append(name)
    return [group for group in groups.values() if len(group) > 1]
