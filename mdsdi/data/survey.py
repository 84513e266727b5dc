"""Looks at every example once: counts it, proves that it decodes, and notices what is off."""

import hashlib
import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mdsdi.data.digits import SWAPPED
from mdsdi.data.doubts import LEAST_GREYS, Doubts
from mdsdi.data.example import Example, Source
from mdsdi.data.grouping import Groups, Seen, conflicts, find_groups
from mdsdi.data.images import Decoded, MissingDecoderError, OversizedImageError, UnreadableImageError, read_page
from mdsdi.data.intensity import Intensity, Levels, chosen_intensity, fitting_intensity
from mdsdi.data.photos import require_domains
from mdsdi.data.recipe import Recipe
from mdsdi.data.spelling import look_alikes, spelling
from mdsdi.spec.catalogue import CATALOGUE, domain_id
from mdsdi.spec.data_config import to_type
from mdsdi.util.errors import UserError, listed
from mdsdi.util.progress import track

# Enough of a JPEG to tell pictures apart, and quick to decode.
PROOF_SIDE = 64
ONE_SITE = "All images count as one site, so no shift between sites can be measured."
SKIP_ADVICE = (
    "Replace or remove such files, or leave them out with -S data.skip_unreadable=true "
    "(`skip_unreadable: true` under data in params.yaml)."
)


class _DeepPicture(NamedTuple):
    domain: str
    name: str
    levels: Levels


class Survey:
    """Its findings are whole once `sound_examples` has ended. `merged` maps other spellings to their class's name."""

    def __init__(self, recipe: Recipe, source: Source) -> None:
        self.recipe = recipe
        self.source = source
        self.benchmark = None if recipe.own else CATALOGUE[recipe.name]
        self.counts: dict[str, Counter[str]] = defaultdict(Counter)
        self.unreadable: list[str] = []
        self.merged: dict[str, str] = {}
        self._known_bad: list[str] = []
        self._with_unreadable: set[str] = set()
        self.leaks: list[str] = []
        self.repeats: list[str] = []
        self._rows: list[Seen] = []
        # For each picture's pixels, the first row in each domain that has them.
        self._first_rows: dict[bytes, dict[str, int]] = defaultdict(dict)
        self._chosen = chosen_intensity(recipe.own.window) if recipe.own else None
        self._deep: list[_DeepPicture] = []
        self.doubts = Doubts()

    def sound_examples(self, stop_at_oversized: bool = False) -> Iterator[tuple[Example, bytes]]:
        for example in track(self.source.examples, f"Reading {self.recipe.name}", self.source.total):
            try:
                content = example.read()
                if not self.recipe.digits:
                    self._inspect(example, content)
            except MissingDecoderError as error:
                # Never skipped: a dataset must not depend on what is installed.
                raise UserError(f"{example.name} {error}.{self._offer_to_exclude(example.name)}") from None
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
        self._doubt_deep_pictures()

    def _offer_to_exclude(self, name: str) -> str:
        suffix = os.path.splitext(name)[1]
        if not self.recipe.own or not suffix[1:].isalpha():
            return ""
        patterns = json.dumps([*(self.recipe.own.exclude or []), f"*{suffix}"])
        return f" Or leave such files out: {to_type(self.recipe.section, 'exclude', patterns)}"

    def _is_known_bad(self, example: Example) -> bool:
        place = domain_id(example.domain), example.name.rpartition("/")[2]
        paths = [name.split("/") for name in self.benchmark.known_bad] if self.benchmark else []
        return any(place == (parts[0], parts[-1]) for parts in paths)

    def _merge_spellings(self) -> None:
        """`Dog` and `dog` are one class, under the commoner name. A domain with both means two, as letters do."""
        totals = sum(self.counts.values(), Counter[str]())
        spellings = defaultdict(list)
        for label in totals:
            spellings[spelling(label)].append(label)
        for alike in spellings.values():
            if len(alike) > 1 and all(len(counts.keys() & alike) < 2 for counts in self.counts.values()):
                name = max(alike, key=lambda label: (totals[label], label))
                self.merged |= {label: name for label in alike if label != name}
        for domain, counts in self.counts.items():
            self.counts[domain] = Counter({self.merged.get(label, label): count for label, count in counts.items()})

    def _inspect(self, example: Example, content: bytes) -> None:
        page = read_page(content, PROOF_SIDE, self.recipe.max_megapixels, ignore_window=bool(self._chosen))
        if page.levels:
            self._deep.append(_DeepPicture(example.domain, example.name, page.levels))
            self.doubts.count_pages(example.name, page.pages)
        else:
            self.doubts.look(example.name, page.picture())
        number = len(self._rows)
        firsts = self._first_rows[_signature(page)]
        if example.domain in firsts:
            earlier = self._rows[firsts[example.domain]]
            if earlier.label == example.label:
                self.repeats.append(f"{earlier.name} = {example.name}")
        elif firsts:
            self.leaks.append(f"{self._rows[min(firsts.values())].name} = {example.name}")
        first = firsts.setdefault(example.domain, number)
        self._rows.append(Seen(example.domain, example.label, example.name, example.group, page.patient, first))

    def _doubt_deep_pictures(self) -> None:
        for picture in self._deep:
            if picture.levels.greys(self.intensity) < LEAST_GREYS:
                self.doubts.flat.append(picture.name)

    @cached_property
    def intensity(self) -> Intensity | None:
        """The rule for pictures of more than 8 bits."""
        if not self._deep:
            return None
        sites = defaultdict(list)
        for picture in self._deep:
            sites[picture.domain].append(picture.levels)
        return self._chosen or fitting_intensity(list(sites.values()))

    @cached_property
    def groups(self) -> Groups | None:
        """None for a benchmark, which is split as published."""
        return None if self.benchmark else find_groups(self._rows)

    @property
    def hides_groups(self) -> bool:
        is_wanted = bool(self.recipe.own and self.recipe.own.shared_groups == "leave_out")
        return is_wanted and bool(self.groups and self.groups.shared)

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

    def notes(self, most: int | None = 3) -> list[str]:
        """All that the user should know, the gravest first."""
        return self._conflicts() + self.departures() + self.observations(most)

    def _conflicts(self) -> list[str]:
        if not (found := conflicts(self._rows)):
            return []
        named = (f"{rows[0].name} ({listed(sorted({row.label for row in rows}), 3)})" for rows in found)
        side = "" if self.benchmark else ", on one side of the split"
        return [f"Conflicting labels on {len(found):,} image(s): {listed(named, 3)}. Each counts under each{side}."]

    def observations(self, most: int | None = 3) -> list[str]:
        """What may mislead, though training can go on. Each names at most `most` examples."""
        classes = self.classes
        notes = [*self.source.remarks, *self._on_intensity(), *self.doubts.notes(most), *self._on_groups()]
        if len(self.counts) == 1:
            notes.append(ONE_SITE)
        if self.merged:
            pairs = (f"{other} = {name}" for other, name in sorted(self.merged.items()))
            notes.append(f"Spellings taken as one class: {listed(pairs, most)}.")
        notes += [f"Domains that may be one: {listed(alike)}." for alike in look_alikes(self.domains.values())]
        notes += [f"Classes that may be one: {listed(alike)}." for alike in look_alikes(classes)]
        for name in self.domains.values():
            if missing := [label for label in classes if label not in self.counts[name]]:
                notes.append(f"Domain {name} has no image of: {listed(missing, most)}.")
        if self.leaks:
            notes.append(
                f"Leak: {len(self.leaks):,} image(s) stand in two domains, so holding one out does not hide them: "
                f"{listed(self.leaks, most)}."
            )
        if self.repeats:
            notes.append(f"{len(self.repeats):,} duplicate image(s) within a domain: {listed(self.repeats, most)}.")
        return notes

    def _on_intensity(self) -> list[str]:
        section = self.recipe.section
        if not self._deep:
            return [f"Nothing reads {section}.window, since no image has more than 8 bits."] if self._chosen else []
        rule = self.intensity or "over the whole range of their type"
        note = f"{len(self._deep):,} image(s) have more than 8 bits, and are read {rule}. Models keep this rule."
        if self.recipe.own and not self._chosen:
            note += f" For another: {to_type(section, 'window', '[BLACK,WHITE]')}"
        return [note]

    def _on_groups(self) -> list[str]:
        if not self.groups:
            return []
        if not (shared := self.groups.shared):
            return self.groups.notes
        note = f"{len(shared):,} group(s) stand in several domains: {listed(shared, 3)}. "
        if self.hides_groups:
            note += (
                "Those of a held-out domain are left out of the sources. If each site numbers its own, or they are "
                f"shared on purpose: {to_type(self.recipe.section, 'shared_groups', 'keep')}"
            )
        else:
            note += "With `shared_groups: keep`, those of a held-out domain are trained on in the sources."
        return [*self.groups.notes, note]


def _signature(page: Decoded) -> bytes:
    """Equal for equal pictures, whatever their files' format."""
    pixels = np.asarray(page.ready) if page.values is None else page.values
    return hashlib.sha1(repr(pixels.shape).encode() + pixels.tobytes()).digest()
