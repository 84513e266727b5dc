"""First-order meta-learning without copying a model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from mdsdi.methods.base import Task

ADAM_EPSILON = 1e-8


def gradient(loss: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    return list(torch.autograd.grad(loss, weights))


@torch.no_grad()
def accumulate(weights: Sequence[Tensor], gradients: Sequence[Tensor], scale: float) -> None:
    """Add `scale` times the gradients to what the next optimizer step will use."""
    for weight in weights:
        if weight.grad is None:
            # Fused Adam reads memory in order, so a gradient must have its weight's layout.
            weight.grad = torch.zeros_like(weight)
    torch._foreach_add_([weight.grad for weight in weights], list(gradients), alpha=scale)  # type: ignore[misc]


@contextmanager
def sign_step(weights: Sequence[Tensor], gradients: Sequence[Tensor], task: Task) -> Iterator[None]:
    """Within the block, the weights are where the first step of a fresh Adam would put them."""
    originals = [weight.data for weight in weights]
    directions = list(gradients)
    if task.weight_decay:
        directions = list(torch._foreach_add(directions, originals, alpha=task.weight_decay))
    sizes = torch._foreach_abs(directions)
    torch._foreach_add_(sizes, ADAM_EPSILON)
    for weight, moved in zip(weights, torch._foreach_addcdiv(originals, directions, sizes, -task.lr), strict=True):
        weight.data = moved
    del sizes
    try:
        yield
    finally:
        for weight, original in zip(weights, originals, strict=True):
            weight.data = original
