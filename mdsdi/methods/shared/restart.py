"""Starting an optimizer afresh when the objective changes."""

from torch.optim import Optimizer


def restart(optimizer: Optimizer, lr: float | None = None) -> None:
    """Forget the moments, which are on the old scale of the gradient, and go on at `lr` if it is given."""
    optimizer.state.clear()
    if lr is not None:
        for group in optimizer.param_groups:
            group["lr"] = lr
