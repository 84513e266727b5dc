"""Bicubic resampling of position embeddings, whose backward pass torch refuses on a GPU that must be deterministic."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class ResamplingByMatrices(TorchFunctionMode):
    """Within it, each bicubic resampling is worked out once, as a matrix for each side, and then multiplied."""

    def __init__(self) -> None:
        super().__init__()
        self._matrices: dict[str, tuple[Tensor, Tensor]] = {}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        if function is not F.interpolate or options.get("mode") != "bicubic":
            return function(*args, **options)
        [grid] = args
        key = repr((grid.shape[2:], grid.dtype, grid.device, options))
        if key not in self._matrices:
            self._matrices[key] = _matrices(grid, options)
        down, across = self._matrices[key]
        with torch.autocast(grid.device.type, enabled=False):
            return down @ grid @ across


def _matrices(grid: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """A row of ones stays even when it is resampled, so any one column of the result holds that row's weights."""
    height, width = grid.shape[2:]
    rows = torch.eye(height, dtype=torch.float64)[None, :, :, None].expand(-1, -1, -1, width)
    columns = torch.eye(width, dtype=torch.float64)[None, :, None, :].expand(-1, -1, height, -1)
    down = F.interpolate(rows, **options)[0, :, :, 0].T
    across = F.interpolate(columns, **options)[0, :, 0, :]
    return down.to(grid), across.to(grid)


def needs_matrices(images: Tensor) -> bool:
    return not images.is_cpu and torch.is_grad_enabled() and torch.are_deterministic_algorithms_enabled()
