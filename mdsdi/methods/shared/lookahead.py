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
    for weight, addend in zip(weights, gradients, strict=True):
        if weight.grad is None:
            # Fused Adam reads memory in order, so a gradient must have its weight's layout.
            weight.grad = torch.zeros_like(weight)
        weight.grad.add_(addend, alpha=scale)


@contextmanager
def sign_step(weights: Sequence[Tensor], gradients: Sequence[Tensor], task: Task) -> Iterator[None]:
    """Within the block, the weights are where the first step of a fresh Adam would put them."""
    originals = [weight.data for weight in weights]
    with torch.no_grad():
        for weight, direction in zip(weights, gradients, strict=True):
            if task.weight_decay:
                direction = direction.add(weight, alpha=task.weight_decay)
            weight.data = weight.addcdiv(direction, direction.abs().add_(ADAM_EPSILON), value=-task.lr)
    try:
        yield
    finally:
        for weight, original in zip(weights, originals, strict=True):
            weight.data = original
