"""Model selection. The default rule reads source validation and nothing else."""

from collections.abc import Iterable, Sequence

from mdsdi.spec.runs import Validation


def by_validation(checkpoints: Iterable[Validation]) -> Validation:
    """The highest accuracy; a tie goes to the lower loss, and then to the earlier one."""
    return max(checkpoints, key=lambda checkpoint: checkpoint.merit)


def by_oracle(checkpoints: Iterable[Validation]) -> Validation:
    """The highest accuracy on the held-out domain. That is cheating, and is labelled so wherever it shows."""
    return max(checkpoints, key=lambda checkpoint: checkpoint.held_out_accuracy or 0)


def by_tie_rules(checkpoints: Sequence[Validation]) -> dict[str, Validation]:
    """What each way of reading source validation would select. The released mDSDI takes the lowest loss."""
    ours = by_validation(checkpoints)
    tied = [checkpoint for checkpoint in checkpoints if checkpoint.merit[0] == ours.merit[0]]
    lowest_loss = min(checkpoints, key=lambda checkpoint: checkpoint.loss)
    return {"Lower loss (ours)": ours, "First": tied[0], "Last": tied[-1], "Released code": lowest_loss}
