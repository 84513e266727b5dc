"""Looks at every example once: counts it, proves that it decodes, and notices what is off."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator

from mdsdi.data.digits import SWAPPED
from mdsdi.data.example import Example, Source
from mdsdi.data.images import OversizedImageError, UnreadableImageError, decode
from mdsdi.data.photos import require_domains
from mdsdi.data.recipe import Recipe
from mdsdi.spec.catalogue import CATALOGUE, domain_id
from mdsdi.util.errors import UserError, listed
from mdsdi.util.progress import track

# Enough of a JPEG to tell pictures apart, and quick to decode.
PROOF_SIDE = 64


class Survey:
    def __init__(self, recipe: Recipe, source: Source) -> None:
        self.recipe, self.source = recipe, source
        self.benchmark = None if recipe.own else CATALOGUE[recipe.name]
        self.counts: dict[str, Counter[str]] = defaultdict(Counter)
        self.unreadable: list[str] = []
        self.leaks: list[str] = []
        self.repeats: list[str] = []
        self._first_seen: dict[bytes, tuple[str, str]] = {}

    def sound_examples(self, stop_at_oversized: bool = False) -> Iterator[tuple[Example, bytes]]:
        for example in track(self.source.examples, f"Reading {self.recipe.name}", self.source.total):
            try:
                content = example.read()
                if not self.recipe.digits:
                    self._inspect(example, content)
            except (UnreadableImageError, OSError) as error:
                why = f"cannot be opened ({error.strerror})" if isinstance(error, OSError) else error
                self.unreadable.append(f"{example.name} {why}")
                if stop_at_oversized and isinstance(error, OversizedImageError):
                    raise UserError(f"{self.unreadable[-1]}.") from None
                continue
            if not (self.recipe.digits and example.domain == SWAPPED):
                self.counts[example.domain][example.label] += 1
            yield example, content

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

    def departures(self) -> list[str]:
        """What was left out, and how a benchmark's images differ from the published ones."""
        notes = list(self.source.notes)
        if self.unreadable and self.recipe.skip_unreadable:
            notes.append(f"Skipped {len(self.unreadable):,} unreadable image(s): {listed(self.unreadable, 3)}.")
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
        classes, notes = self.classes, []
        for name in self.domains.values():
            if missing := [label for label in classes if label not in self.counts[name]]:
                notes.append(f"Domain {name} has no image of: {listed(missing, most)}.")
        spellings = defaultdict(list)
        for label in classes:
            spellings[domain_id(label)].append(label)
        notes += [f"Classes that may be one: {listed(alike)}." for alike in spellings.values() if len(alike) > 1]
        if self.leaks:
            notes.append(
                f"Leak: {len(self.leaks):,} image(s) stand in two domains, so holding one out does not hide them: "
                f"{listed(self.leaks, most)}."
            )
        if self.repeats:
            notes.append(f"{len(self.repeats):,} duplicate image(s) within a domain: {listed(self.repeats, most)}.")
        return notes
