"""Model selection. The default rule reads source validation and nothing else."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from mdsdi.spec.runs import Validation


def by_validation(checkpoints: Iterable[Validation]) -> Validation:
    """The highest accuracy; a tie goes to the lower loss, and then to the earlier one. SWAD's mean outranks all."""
    return max(checkpoints, key=lambda checkpoint: (checkpoint.window is not None, checkpoint.merit))


def by_oracle(checkpoints: Iterable[Validation]) -> Validation:
    """The highest accuracy on the held-out domain. That is cheating, and is labelled so wherever it shows."""
    return max(checkpoints, key=lambda checkpoint: checkpoint.held_out_accuracy or 0)


def by_tie_rules(checkpoints: Sequence[Validation]) -> dict[str, Validation]:
    """What each way of reading source validation would select. The released mDSDI takes the lowest loss."""
    ours = by_validation(checkpoints)
    tied = [checkpoint for checkpoint in checkpoints if checkpoint.merit[0] == ours.merit[0]]
    lowest_loss = min(checkpoints, key=lambda checkpoint: checkpoint.loss)
    return {"Lower loss (ours)": ours, "First": tied[0], "Last": tied[-1], "Released code": lowest_loss}


def left_out_scores(histories: Mapping[str, Sequence[Validation]]) -> dict[int, float]:
    """For each step, the mean over the sources of the accuracy on one in the run that left it out.

    Those runs also score the test domain, which is never read here. One that has diverged counts as 0.
    """
    scores = defaultdict[int, float](float)
    for source, history in histories.items():
        for checkpoint in history:
            scores[checkpoint.step] += (checkpoint.held_out_by_domain or {})[source] / len(histories)
    return {step: round(score, 9) for step, score in scores.items()}
