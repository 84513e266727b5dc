"""Dividing a backbone's rows among processes.

Every process makes the same step on the same batch, and only the backbone's rows are divided. The
gradients are summed inside the graph, so `backward` and `autograd.grad` both see the full batch.
DDP reduces after `backward` only, which is wrong for penalties and for meta-learning.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


class ProcessGroup(Protocol):
    """The processes of one run. An `accelerate.Accelerator` is one."""

    @property
    def num_processes(self) -> int: ...
    @property
    def process_index(self) -> int: ...
    def reduce(self, tensor: Tensor, reduction: str) -> Tensor: ...
    def gather(self, tensor: Tensor) -> Tensor: ...


class _SumGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, processes: ProcessGroup, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.processes = processes
        return tuple(tensor.view_as(tensor) for tensor in tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        summed = ctx.processes.reduce(torch.cat([gradient.flatten() for gradient in gradients]), "sum")
        parts = summed.split([gradient.numel() for gradient in gradients])
        return None, *(part.view(gradient.shape) for part, gradient in zip(parts, gradients, strict=True))


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, processes: ProcessGroup, rows: Tensor) -> Tensor:
        ctx.processes = processes
        return processes.gather(rows.contiguous())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient.chunk(ctx.processes.num_processes)[ctx.processes.process_index]


def run_shared(
    network: Callable[[dict[str, Tensor], Tensor], Tensor],
    weights: dict[str, Tensor],
    images: Tensor,
    processes: ProcessGroup,
) -> Tensor:
    """`network(weights, images)`, with this process computing its share of the rows."""
    rows, inputs = len(images), {**weights, "": images}
    if names := [name for name, tensor in inputs.items() if tensor.requires_grad and torch.is_grad_enabled()]:
        inputs |= zip(names, _SumGradients.apply(processes, *(inputs[name] for name in names)), strict=True)
    images = inputs.pop("")
    # Shares must be equal, so the last row fills any gap, and its copies are cut off again.
    share = -(-rows // processes.num_processes)
    own = (torch.arange(share, device=images.device) + processes.process_index * share).clamp_max(rows - 1)
    return _GatherRows.apply(processes, network(inputs, images[own]))[:rows]
