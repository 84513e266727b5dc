"""Model selection. The default rule reads source validation and nothing else."""

from collections.abc import Iterable

from mdsdi.spec.runs import Validation


def by_validation(checkpoints: Iterable[Validation]) -> Validation:
    """The highest accuracy; a tie goes to the lower loss, and then to the earlier one."""
    return max(checkpoints, key=lambda checkpoint: (checkpoint.accuracy, -checkpoint.loss))


def by_oracle(checkpoints: Iterable[Validation]) -> Validation:
    """The highest accuracy on the held-out domain. That is cheating, and is labelled so wherever it shows."""
    return max(checkpoints, key=lambda checkpoint: checkpoint.held_out_accuracy or 0)
