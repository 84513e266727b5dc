"""Dividing a backbone's rows among processes.

Every process makes the same step on the same batch, and only the backbone's rows are divided. The
gradients are summed inside the graph, so `backward` and `autograd.grad` both see the full batch.
DDP reduces after `backward` only, which is wrong for penalties and for meta-learning.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mdsdi.util.processes import ProcessGroup, own_share


class _SumGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, processes: ProcessGroup, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.processes = processes
        ctx.layouts = [torch.empty_like(tensor, device="meta") for tensor in tensors]
        return tuple(tensor.view_as(tensor) for tensor in tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        # Each sum is laid out like its channels-last weight, or the optimizers would leave their fast path.
        def views(flat: Tensor) -> list[Tensor]:
            parts = flat.split([layout.numel() for layout in ctx.layouts])
            return [part.as_strided(t.shape, t.stride()) for part, t in zip(parts, ctx.layouts, strict=True)]

        flat = gradients[0].new_empty(sum(layout.numel() for layout in ctx.layouts))
        torch._foreach_copy_(views(flat), gradients)
        return None, *views(ctx.processes.reduce(flat, "sum"))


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
    rows = len(images)
    inputs = {**weights, "": images}
    if names := [name for name, tensor in inputs.items() if tensor.requires_grad and torch.is_grad_enabled()]:
        inputs |= zip(names, _SumGradients.apply(processes, *(inputs[name] for name in names)), strict=True)
    images = inputs.pop("")
    share = own_share(rows, processes)
    own = torch.arange(share.start, share.stop, device=images.device).clamp_max(rows - 1)
    return _GatherRows.apply(processes, network(inputs, images[own]))[:rows]
