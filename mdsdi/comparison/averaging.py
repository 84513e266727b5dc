"""The average of the good candidates, in the place of the best one.

With few sites the best is mostly the luckiest. So all that come near it are averaged, and none need prove a lead.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from mdsdi.comparison.candidates import Candidate, HeldOutScores
from mdsdi.comparison.choice import Choice, Evidence, best_head, on_their_folds, scored
from mdsdi.comparison.leads import all_leads

# A member makes at most this many times the best one's errors.
NEAR = 1.25
# The same where a single source judges by its own images, which says less of another site.
NEAR_WITHIN_A_SOURCE = 2.0
MOST_MEMBERS = 4


def neighbours(fold: int, count: int) -> tuple[int, ...]:
    """The folds that judge the members without this one. All others would take a tuning for every pair."""
    return tuple(sorted({(fold - 1) % count, (fold + 1) % count}))


def with_average(evidence: Evidence, choice: Choice, tuned: Sequence[Candidate]) -> Choice:
    """`choice` was made among the linear heads and the methods on features."""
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
    return Candidate.average_of(members) if len(members) > 1 else members[0]
