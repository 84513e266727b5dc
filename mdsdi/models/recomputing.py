"""Saving memory: keep a part's input alone, and compute the rest again in the backward pass."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint


def recomputed(part: nn.Module, *inputs: Any, **options: Any) -> Any:
    # The weights are passed along because the recomputation may come after they were swapped back.
    return checkpoint(functional_call, part, dict(part.named_parameters()), inputs, options, use_reentrant=False)


def recompute_blocks(network: nn.Module) -> None:
    """For a network whose own code calls its blocks. No weight changes its name."""
    for block in blocks_of(network):
        block.forward = partial(_forward, block)


def _forward(block: nn.Module, *inputs: Any, plainly: bool = False, **options: Any) -> Any:
    if plainly or not torch.is_grad_enabled():
        return type(block).forward(block, *inputs, **options)
    return recomputed(block, *inputs, plainly=True, **options)


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists that hold no plain layer."""
    for child in module.children():
        members = list(child.children()) if isinstance(child, nn.ModuleList | nn.Sequential) else []
        if members and all(list(member.children()) and not isinstance(member, nn.ModuleList) for member in members):
            yield from members
        else:
            yield from blocks_of(child)
