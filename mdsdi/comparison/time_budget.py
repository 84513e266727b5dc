"""Spending a comparison's minutes: while the best candidate scores poorly, the next slower one that fits is tried.

What is stored costs as if it were new, and each time is estimated once, so that a repeated command makes the same plan.
"""

import sys
import time
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

from mdsdi.comparison.backbones import embed_all, head_specs
from mdsdi.comparison.candidates import Candidate, Encoder
from mdsdi.comparison.holding_out import lone_sites
from mdsdi.comparison.search_space import Entry, frozen_entries, tuned_entries
from mdsdi.comparison.selection import neighbours
from mdsdi.comparison.trials import CandidateScorer
from mdsdi.errors import UserError, warn
from mdsdi.execution.estimate import side_by_side
from mdsdi.execution.local import seats
from mdsdi.models.weights import pretrained_state
from mdsdi.planning.cost import Shape
from mdsdi.planning.planner import Planner
from mdsdi.spec.identity import encoder_key
from mdsdi.spec.runs import RunSpec
from mdsdi.training import features, hardware
from mdsdi.training.stopwatch import Stopwatch
from mdsdi.util.machine import release_memory
from mdsdi.util.progress import duration

USUAL_MINUTES = 20.0
GOOD_ENOUGH = 95.0
# With fewer images a tuning learns them by heart, and their scores cannot tell.
FEWEST_TO_TUNE = 150
SECOND_BACKBONE_COST = 2.8  # of SigLIP's time, over DINOv2-small's
SECONDS_AROUND_A_RUN = 4.0  # loading the network, and storing it
SECONDS_BESIDES = 45.0  # reading, planning, the methods on features, and writing the model
TIMED_DECODINGS = 8


class Work(NamedTuple):
    """A candidate's seconds: on the whole machine, in each run that scores it, and in the run that would ship it."""

    embedding: float = 0.0
    scoring: tuple[float, ...] = ()
    shipping: float = 0.0


def clock_seconds(works: list[Work], seats: int) -> float:
    """Candidates are scored one after another, and at worst all are then trained for shipping together."""
    scoring = sum(work.embedding + side_by_side(work.scoring, seats) for work in works)
    return scoring + side_by_side((work.shipping for work in works), seats)


class Untried(NamedTuple):
    """The first candidate that did not fit, and the minutes in which it would."""

    candidate: Candidate
    minutes: float


class TimeBudget:
    """`scorer` starts with the first backbone alone."""

    def __init__(self, scorer: CandidateScorer, minutes: float) -> None:
        self.scorer = scorer
        self.minutes = minutes
        self.untried: Untried | None = None
        self._workspace = scorer.workspace
        self._device = hardware.device_for(scorer.workspace.config.compute)
        self._images = len(scorer.folds.labels)
        self._first = next(iter(scorer.backbones.values())).heads["probe"].backbone
        self._seats = len(seats(scorer.workspace.config.compute, []))
        self._planned = [Work(SECONDS_BESIDES + sum(map(self._embedding_seconds, scorer.backbones)))]

    def add_second_backbone(self, encoder: Encoder) -> None:
        """The default one, if it fits. It is not timed, for that would take its download."""
        first = next(iter(self.scorer.backbones))
        if self._fits(Candidate("probe", *encoder), Work(SECOND_BACKBONE_COST * self._embedding_seconds(first))):
            self.scorer.add_heads(embed_all(self._workspace, self.scorer.dataset, [encoder], required=False))

    def spend(self) -> bool:
        """Returns whether the plain heads scored poorly."""
        if (best := self.scorer.best_score()) >= GOOD_ENOUGH:
            return False
        release_memory()
        _say(f"The best head has {best:.1f}. Timing the rest of the search space.")
        plan = self._plan()
        _say(f"Within {self.minutes:g} minutes in all, until one has {GOOD_ENOUGH:g}:" if plan else "None fits.")
        for entry, seconds in plan:
            _say(f"  {entry.candidate}, about {duration(seconds)}")
        for entry, _ in plan:
            _say(f"Next: {entry.candidate}.")
            try:
                self._try(entry)
            except UserError as error:
                warn(f"{entry.candidate} is left out. {error}")
            if self.scorer.best_score() >= GOOD_ENOUGH:
                break
        return True

    def _plan(self) -> list[tuple[Entry, float]]:
        plan = []
        for entry in self._entries():
            try:
                work = self._work(entry)
            except UserError as error:
                warn(f"{entry.candidate} is left out. {error}")
                continue
            before = clock_seconds(self._planned, self._seats)
            if self._fits(entry.candidate, work):
                plan.append((entry, clock_seconds(self._planned, self._seats) - before))
        return plan

    def _entries(self) -> list[Entry]:
        scorer = self.scorer
        config = next(iter(scorer.backbones.values())).config
        tuned = []
        has_sites = scorer.held_out.kind == "sites" and not lone_sites(scorer.dataset, scorer.held_out)
        if has_sites and self._images >= FEWEST_TO_TUNE:
            tuned = tuned_entries(config, self._first, len(self._workspace.domains) - 1, self._device)
        return [*tuned[:1], *frozen_entries(config, self._first, self._device), *tuned[1:]]

    def _fits(self, candidate: Candidate, work: Work) -> bool:
        minutes = clock_seconds([*self._planned, work], self._seats) / 60
        if minutes > self.minutes:
            self.untried = self.untried or Untried(candidate, minutes)
            return False
        self._planned.append(work)
        return True

    def _try(self, entry: Entry) -> None:
        if entry.is_frozen:
            encoders = [entry.candidate.encoder]
            self.scorer.add_heads(embed_all(self._workspace, self.scorer.dataset, encoders, config=entry.config))
        else:
            pretrained_state(self._specs(entry)[0].backbone)  # fetched here, where a failure is told once
            self.scorer.add_tuned(entry.candidate, Planner(entry.config, "erm"), self._held_out)

    def _embedding_seconds(self, encoder: Encoder) -> float:
        embedded = self.scorer.backbones[encoder]
        key = encoder_key(embedded.heads["probe"].backbone)
        return self._remembered(key, lambda: self._images * embedded.speed.seconds_an_image)

    def _work(self, entry: Entry) -> Work:
        if not entry.is_frozen:
            shipping, *scoring = (
                self._remembered(spec.identity, partial(self._tuning_seconds, spec)) for spec in self._specs(entry)
            )
            return Work(scoring=tuple(scoring), shipping=shipping)
        workspace = self._workspace
        backbone = head_specs(entry.config, workspace.dataset)["probe"].backbone
        threads = entry.config.compute.embedding_threads
        speed = partial(features.encoder_speed, workspace.store, self.scorer.dataset, backbone, self._device, threads)
        return Work(self._remembered(encoder_key(backbone), lambda: self._images * speed().seconds_an_image))

    @property
    def _held_out(self) -> list[tuple[int, ...]]:
        """Each fold, and then each pair in which one judges the choice without the other."""
        count = self.scorer.folds.count
        pairs = {tuple(sorted((fold, judge))) for fold in range(count) for judge in neighbours(fold, count)}
        return [*((fold,) for fold in range(count)), *(sorted(pairs) if count > 2 else [])]

    def _specs(self, entry: Entry) -> list[RunSpec]:
        """The run on all sites comes first."""
        planner = Planner(entry.config, "erm")
        return [
            self.scorer.planned(planner, "erm", folds, self.scorer.seeds[0]).spec for folds in ((), *self._held_out)
        ]

    def _tuning_seconds(self, spec: RunSpec) -> float:
        info = self._workspace.info
        around = SECONDS_AROUND_A_RUN + self._images * self._decoding_seconds
        return around + self._stopwatch.seconds(spec, Shape.of(spec, info.sizes, len(info.classes)))

    @cached_property
    def _stopwatch(self) -> Stopwatch:
        return Stopwatch(self._workspace.config)

    @cached_property
    def _decoding_seconds(self) -> float:
        start = time.perf_counter()
        for part in range(TIMED_DECODINGS):
            self.scorer.dataset.picture(part * self._images // TIMED_DECODINGS)
        return (time.perf_counter() - start) / TIMED_DECODINGS

    def _remembered(self, name: str, measure: Callable[[], float]) -> float:
        workspace = self._workspace
        names = [name, workspace.info.fingerprint, repr(workspace.config.compute)]
        return features.remembered_seconds(workspace.store, self._first, self._device, names, measure)


def _say(text: str) -> None:
    print(text, file=sys.stderr)
