"""Looks at every example once: counts it, proves that it decodes, and notices what is off."""

import hashlib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from mdsdi.data.digits import SWAPPED
from mdsdi.data.example import Example, Source
from mdsdi.data.images import MissingDecoderError, OversizedImageError, UnreadableImageError, decode
from mdsdi.data.photos import require_domains
from mdsdi.data.recipe import Recipe
from mdsdi.spec.catalogue import CATALOGUE, domain_id
from mdsdi.util.errors import UserError, listed
from mdsdi.util.progress import track

# Enough of a JPEG to tell pictures apart, and quick to decode.
PROOF_SIDE = 64
ONE_SITE = "All images count as one site, so no shift between sites can be measured."
SKIP_ADVICE = (
    "Replace or remove such files, or leave them out with -S data.skip_unreadable=true "
    "(`skip_unreadable: true` under data in params.yaml)."
)


def _look_alike(names: Iterable[str]) -> list[list[str]]:
    """Groups of names that differ only in case, punctuation or the form of their letters."""
    groups = defaultdict(list)
    for name in names:
        groups[domain_id(unicodedata.normalize("NFKC", name)).strip("_") or name].append(name)
    return [group for group in groups.values() if len(group) > 1]


class Survey:
    """Its findings are whole once `sound_examples` has ended. `merged` maps other spellings to their class's name."""

    def __init__(self, recipe: Recipe, source: Source) -> None:
        self.recipe, self.source = recipe, source
        self.benchmark = None if recipe.own else CATALOGUE[recipe.name]
        self.counts: dict[str, Counter[str]] = defaultdict(Counter)
        self.unreadable: list[str] = []
        self.merged: dict[str, str] = {}
        self._known_bad: list[str] = []
        self._with_unreadable: set[str] = set()
        self.leaks: list[str] = []
        self.repeats: list[str] = []
        self._first_seen: dict[bytes, tuple[str, str]] = {}

    def sound_examples(self, stop_at_oversized: bool = False) -> Iterator[tuple[Example, bytes]]:
        for example in track(self.source.examples, f"Reading {self.recipe.name}", self.source.total):
            try:
                content = example.read()
                if not self.recipe.digits:
                    self._inspect(example, content)
            except MissingDecoderError as error:
                # Never skipped: a dataset must not depend on what is installed.
                raise UserError(f"{example.name} {error}.") from None
            except (UnreadableImageError, OSError) as error:
                if self._is_known_bad(example):
                    self._known_bad.append(example.name)
                    continue
                self._with_unreadable.add(example.domain)
                why = f"cannot be opened ({error.strerror})" if isinstance(error, OSError) else error
                self.unreadable.append(f"{example.name} {why}")
                if stop_at_oversized and isinstance(error, OversizedImageError):
                    raise UserError(f"{self.unreadable[-1]}.") from None
                continue
            if not (self.recipe.digits and example.domain == SWAPPED):
                self.counts[example.domain][example.label] += 1
            yield example, content
        self._merge_spellings()

    def _is_known_bad(self, example: Example) -> bool:
        place = domain_id(example.domain), example.name.rpartition("/")[2]
        paths = [name.split("/") for name in self.benchmark.known_bad] if self.benchmark else []
        return any(place == (parts[0], parts[-1]) for parts in paths)

    def _merge_spellings(self) -> None:
        """`Dog` and `dog` are one class, under the commoner name. A domain with both means two, as letters do."""
        totals = sum(self.counts.values(), Counter[str]())
        spellings = defaultdict(list)
        for label in totals:
            spellings[re.sub(r"(?<=\w)[ -](?=\w)", "_", label.casefold())].append(label)
        for alike in spellings.values():
            if len(alike) > 1 and all(len(counts.keys() & alike) < 2 for counts in self.counts.values()):
                name = max(alike, key=lambda label: (totals[label], label))
                self.merged |= {label: name for label in alike if label != name}
        for domain, counts in self.counts.items():
            self.counts[domain] = Counter({self.merged.get(label, label): count for label, count in counts.items()})

    def _inspect(self, example: Example, content: bytes) -> None:
        picture = decode(content, PROOF_SIDE, self.recipe.max_megapixels)
        signature = hashlib.sha1(repr(picture.size).encode() + picture.tobytes()).digest()
        if signature not in self._first_seen:
            self._first_seen[signature] = example.domain, example.name
            return
        domain, name = self._first_seen[signature]
        (self.repeats if domain == example.domain else self.leaks).append(f"{name} = {example.name}")

    @property
    def classes(self) -> list[str]:
        return sorted({label for counts in self.counts.values() for label in counts})

    @property
    def domains(self) -> dict[str, str]:
        """Each domain's id and name; a benchmark's in the paper's order."""
        names: dict[str, str] = {}
        for name in sorted(self.counts):
            if (other := names.setdefault(domain_id(name), name)) != name:
                raise UserError(f"The domains '{other}' and '{name}' share the id {domain_id(name)}. Rename one.")
        if not self.benchmark:
            return names
        require_domains(self.benchmark, list(names.values()), self.source.origin)
        return {domain: names[domain] for domain in self.benchmark.domains}

    def errors(self) -> list[str]:
        """What stops training."""
        errors = [] if self.recipe.skip_unreadable and self.counts else [f"{problem}." for problem in self.unreadable]
        if len(self.classes) < 2 and not errors:
            errors.append(f"Two classes or more are needed; found: {listed(self.classes) or 'none'}.")
        return errors

    def advice(self) -> list[str]:
        """The way past `errors`, where they do not name it themselves."""
        return [SKIP_ADVICE] if self.unreadable and not self.recipe.skip_unreadable else []

    def departures(self) -> list[str]:
        """What was left out, and how a benchmark's images differ from the published ones."""
        notes = list(self.source.notes)
        if self.unreadable and self.recipe.skip_unreadable:
            notes.append(f"Skipped {len(self.unreadable):,} unreadable image(s): {listed(self.unreadable, 3)}.")
            if emptied := sorted(self._with_unreadable - self.counts.keys()):
                notes.append(f"Left out {listed(emptied)}, where no image is readable.")
        if self._known_bad:
            notes.append(f"Skipped {listed(self._known_bad)}, which is known to be faulty in the original.")
        if not self.benchmark:
            return notes
        found = {domain: self.counts[name].total() for domain, name in self.domains.items()}
        if found != self.benchmark.domains:
            notes.append(
                f"{self.benchmark.title} has {sum(found.values()):,} images here, and "
                f"{sum(self.benchmark.domains.values()):,} as published"
                + ("." if self.recipe.digits else f" ({self._count_differences(found)}).")
            )
        if len(self.classes) != self.benchmark.classes:
            notes.append(f"It has {len(self.classes)} classes here, and {self.benchmark.classes} as published.")
        return notes

    def _count_differences(self, found: dict[str, int]) -> str:
        assert self.benchmark
        published = self.benchmark.domains
        return "; ".join(f"{d}: {count:,}, not {published[d]:,}" for d, count in found.items() if count != published[d])

    def observations(self, most: int | None = 3) -> list[str]:
        """What may mislead, though training can go on. Each names at most `most` examples."""
        classes, notes = self.classes, list(self.source.remarks)
        if len(self.counts) == 1:
            notes.append(ONE_SITE)
        if self.merged:
            pairs = (f"{other} = {name}" for other, name in sorted(self.merged.items()))
            notes.append(f"Spellings taken as one class: {listed(pairs, most)}.")
        for name in self.domains.values():
            if missing := [label for label in classes if label not in self.counts[name]]:
                notes.append(f"Domain {name} has no image of: {listed(missing, most)}.")
        notes += [f"Domains that may be one: {listed(alike)}." for alike in _look_alike(self.domains.values())]
        notes += [f"Classes that may be one: {listed(alike)}." for alike in _look_alike(classes)]
        if self.leaks:
            notes.append(
                f"Leak: {len(self.leaks):,} image(s) stand in two domains, so holding one out does not hide them: "
                f"{listed(self.leaks, most)}."
            )
        if self.repeats:
            notes.append(f"{len(self.repeats):,} duplicate image(s) within a domain: {listed(self.repeats, most)}.")
        return notes
