"""Which candidate ships, and which would have, had each fold been the new site.

The best of several held-out averages flatters its candidate. So the forecast repeats the whole choice for each fold in
turn, among the other folds alone, and scores the winner on the one that took no part.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from mdsdi.comparison.candidates import Candidate, HeldOutScores
from mdsdi.comparison.leads import FEWEST_TO_TEST, Lead, Pair, all_leads
from mdsdi.errors import UserError
from mdsdi.linear.folds import Folds

MARGIN = 0.5  # in points; a gain below it is not worth a larger backbone, or a less plain head
# A member makes at most this many times the best one's errors.
NEAR = 1.25
# The same where a single source judges by its own images, which says less of another site.
NEAR_WITHIN_A_SOURCE = 2.0
MOST_MEMBERS = 4


class ScoreRequest(NamedTuple):
    """A candidate, scored on `folds` with each held out in turn. The fold `without` takes no part at all."""

    candidate: Candidate
    folds: tuple[int, ...]
    without: int | None = None


class Evidence(Protocol):
    folds: Folds
    metric: str

    @property
    def heads(self) -> list[Candidate]:
        """The linear heads, the simplest first."""

    def methods(self, head: Candidate | None) -> list[Candidate]:
        """The methods on that head's backbone, the simplest first."""

    def score(self, requests: Sequence[ScoreRequest]) -> list[HeldOutScores | None]:
        """Carry them out. None for one that diverged."""


@dataclass(frozen=True)
class Choice:
    """`by_fold` is what the other folds chose without each, and `new_site` how those choices did."""

    standings: dict[Candidate, HeldOutScores]
    diverged: list[Candidate]
    baseline: Candidate
    shipped: Candidate
    leads: dict[Pair, Lead]
    by_fold: list[Candidate]
    new_site: HeldOutScores


def choose(evidence: Evidence) -> Choice:
    every_fold = tuple(range(evidence.folds.count))
    standings = scored(evidence, evidence.heads, every_fold)
    head = best_head(evidence.folds, standings)
    methods = evidence.methods(head)
    standings |= scored(evidence, methods, every_fold)
    diverged = [method for method in methods if method not in standings]
    if not standings:
        raise UserError("Every method diverged in some run: a loss was not finite. Try a lower learning rate.")
    baseline = head or next(iter(standings))
    challengers = [method for method in methods if method in standings and method != baseline]
    leads = all_leads(evidence.folds, evidence.metric, standings, [(method, baseline) for method in challengers])
    by_fold = _nested_choices(evidence, baseline, diverged)
    shipped = _simplest_unbeaten(baseline, challengers, leads)
    return Choice(standings, diverged, baseline, shipped, leads, by_fold, on_their_folds(evidence, by_fold))


def scored(
    evidence: Evidence, candidates: Sequence[Candidate], folds: tuple[int, ...], without: int | None = None
) -> dict[Candidate, HeldOutScores]:
    standings = evidence.score([ScoreRequest(candidate, folds, without) for candidate in candidates])
    return {candidate: standing for candidate, standing in zip(candidates, standings, strict=True) if standing}


def best_head(folds: Folds, heads: Mapping[Candidate, HeldOutScores]) -> Candidate | None:
    """All are one linear layer, so none need prove its lead. A simpler one within MARGIN of the best stands."""
    averages = {head: folds.average(standing.by_site) for head, standing in heads.items()}
    return next((head for head, average in averages.items() if average >= max(averages.values()) - MARGIN), None)


def _simplest_unbeaten(baseline: Candidate, challengers: Sequence[Candidate], leads: Mapping[Pair, Lead]) -> Candidate:
    winners = [method for method in challengers if leads[method, baseline].beyond_noise]
    for method in winners:
        if not any(leads[other, method].beyond_noise for other in winners if other != method):
            return method
    return baseline


@dataclass
class _Contest:
    """The choice without one fold. `remaining` are the `challengers` that have been ahead at every judge so far."""

    without: int
    judges: tuple[int, ...]
    baseline: Candidate
    challengers: list[Candidate]
    remaining: list[Candidate]


def _nested_choices(evidence: Evidence, first_method: Candidate, diverged: Sequence[Candidate]) -> list[Candidate]:
    """Without linear heads, `first_method` is the baseline."""
    folds = evidence.folds
    contests = []
    for fold in range(folds.count):
        judges = tuple(folds.others([fold]))
        head = best_head(folds, scored(evidence, evidence.heads, judges, fold))
        baseline = head or first_method
        challengers = [method for method in evidence.methods(head) if method not in (baseline, *diverged)]
        if len(judges) < FEWEST_TO_TEST:
            challengers = []
        contests.append(_Contest(fold, judges, baseline, challengers, list(challengers)))
    for turn in range(folds.count):
        # Two folds judge each other in the same turn, so that one run serves both.
        _drop_those_behind(evidence, [(contest, (turn - contest.without) % folds.count) for contest in contests])
    return [_winner(evidence, contest) for contest in contests]


def _drop_those_behind(evidence: Evidence, judged: Sequence[tuple[_Contest, int]]) -> None:
    """A lead must hold in every fold, so a method that falls behind in one needs no further runs."""
    requests = []
    for contest, judge in judged:
        if contest.remaining and judge != contest.without:
            requests += [
                ScoreRequest(entrant, (judge,), contest.without) for entrant in (contest.baseline, *contest.remaining)
            ]
    scores = {}
    for request, standing in zip(requests, evidence.score(requests), strict=True):
        scores[request.candidate, request.without] = evidence.folds.average(standing.by_site) if standing else -1.0
    for contest, _ in judged:
        if (contest.baseline, contest.without) in scores:
            to_beat = scores[contest.baseline, contest.without]
            contest.remaining = [method for method in contest.remaining if scores[method, contest.without] > to_beat]


def _winner(evidence: Evidence, contest: _Contest) -> Candidate:
    if not contest.remaining:
        return contest.baseline
    standings = scored(evidence, [contest.baseline, *contest.remaining], contest.judges, contest.without)
    if contest.baseline not in standings:
        return contest.remaining[0]
    challenges = [(method, contest.baseline) for method in contest.challengers]
    leads = all_leads(evidence.folds, evidence.metric, standings, challenges)
    return _simplest_unbeaten(contest.baseline, contest.remaining, leads)


def on_their_folds(evidence: Evidence, by_fold: Sequence[Candidate]) -> HeldOutScores:
    """Each fold's choice, scored on that fold. One that diverges there scores 0."""
    scores = np.zeros((1, len(evidence.folds.sizes)))
    accuracies = np.zeros_like(scores)
    for fold, standing in enumerate(
        evidence.score([ScoreRequest(chosen, (fold,)) for fold, chosen in enumerate(by_fold)])
    ):
        sites = evidence.folds.fold_of_site == fold
        if standing:
            scores[0, sites] = standing.by_site[sites]
            accuracies[0, sites] = standing.accuracies.mean(0)[sites]
    return HeldOutScores(scores, accuracies)


def neighbours(fold: int, count: int) -> tuple[int, ...]:
    """The folds that judge the members without this one. All others would take a tuning for every pair."""
    return tuple(sorted({(fold - 1) % count, (fold + 1) % count}))


def with_ensemble(evidence: Evidence, choice: Choice, tuned: Sequence[Candidate]) -> Choice:
    """An ensemble in the place of `choice`, which was made among the linear heads and the methods on features.

    With few sites the best is mostly the luckiest. So all that come near it are members, and none need prove a lead.
    """
    folds = evidence.folds
    every_fold = tuple(range(folds.count))
    standings = choice.standings | scored(evidence, tuned, every_fold)
    sound = [candidate for candidate in tuned if candidate in standings]
    shipped = _joined(evidence, standings, sound, choice.shipped, NEAR)
    standings |= scored(evidence, [shipped], every_fold)
    by_fold = []
    for fold, single in enumerate(choice.by_fold):
        judged = scored(evidence, [*evidence.heads, *sound, single], neighbours(fold, folds.count), fold)
        by_fold.append(_joined(evidence, judged, sound, single, NEAR if folds.count > 2 else NEAR_WITHIN_A_SOURCE))
    methods = [method for method in choice.standings if method not in evidence.heads]
    return replace(
        choice,
        standings=standings,
        diverged=[*choice.diverged, *(candidate for candidate in tuned if candidate not in sound)],
        shipped=shipped,
        leads=all_leads(folds, evidence.metric, standings, [(method, choice.baseline) for method in methods]),
        by_fold=by_fold,
        new_site=on_their_folds(evidence, by_fold),
    )


def _joined(
    evidence: Evidence,
    standings: Mapping[Candidate, HeldOutScores],
    tuned: Sequence[Candidate],
    single: Candidate,
    near: float,
) -> Candidate:
    """Each backbone enters with its best head. A method that has proved its lead, and is still the best, stays."""
    errors = {candidate: 100 - evidence.folds.average(standing.by_site) for candidate, standing in standings.items()}
    pool = []
    for encoder in dict.fromkeys(head.encoder for head in evidence.heads):
        head = best_head(evidence.folds, {head: standings[head] for head in evidence.heads if head.encoder == encoder})
        assert head
        pool.append(head)
    pool += [candidate for candidate in tuned if candidate in standings]
    least = min(errors[candidate] for candidate in pool)
    if single not in evidence.heads and errors.get(single, 100) <= least:
        return single
    best = sorted(pool, key=lambda candidate: errors[candidate])[:MOST_MEMBERS]
    members = [candidate for candidate in pool if candidate in best and errors[candidate] <= near * least]
    return Candidate.ensemble_of(members) if len(members) > 1 else members[0]
