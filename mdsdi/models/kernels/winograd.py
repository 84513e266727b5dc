"""A 3 × 3 convolution in a fifth of the multiplications (Lavin and Gray, "Fast Algorithms for CNNs", 2016).

torch has no such kernel for a CPU. This one is matrix products alone, so autograd differentiates it to any order.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

TILE = 7  # outputs along each side of a tile
POINTS = TILE + 2
# The transforms are dense, so on larger maps or fewer channels they cost more than they save.
SIDES = (14,)
LEAST_CHANNELS = 128


class Transforms(NamedTuple):
    maps: Tensor  # [POINTS · tiles, side], with the zero padding folded in
    kernel: Tensor  # [POINTS², 9]
    back: Tensor  # [TILE, POINTS]


def evaluation(terms: int) -> np.ndarray:
    # Points spread evenly around the projective line round least: 1.5e-5 in float32, where TF32 has 5e-4.
    angles, powers = np.pi * np.arange(POINTS)[:, None] / POINTS, np.arange(terms)
    return np.sin(angles) ** powers * np.cos(angles) ** powers[::-1]


def to_points() -> np.ndarray:
    return np.linalg.inv(evaluation(POINTS)).T


@cache
def _transforms(side: int, dtype: torch.dtype) -> Transforms:
    tiles = side // TILE
    maps = np.zeros((POINTS, tiles, side + 2))
    for tile in range(tiles):
        maps[:, tile, tile * TILE : tile * TILE + POINTS] = to_points()
    matrices = maps[..., 1:-1].reshape(-1, side), np.kron(evaluation(3), evaluation(3)), evaluation(TILE).T
    with torch.inference_mode(False):  # they are kept, and may later be saved for a backward pass
        return Transforms(*(torch.tensor(np.ascontiguousarray(matrix), dtype=dtype) for matrix in matrices))


def kernels(weight: Tensor) -> Tensor:
    """[POINTS², inputs, outputs]. A point's index runs along the height first, and the width second."""
    outputs, inputs = weight.shape[:2]
    transform = _transforms(TILE, weight.dtype).kernel
    return (transform @ weight.permute(3, 2, 1, 0).reshape(9, -1)).view(POINTS**2, inputs, outputs)


def winograd(maps: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`conv2d(maps, weight, bias, padding=1)`, channels-last, for square maps whose side is a multiple of TILE."""
    rows, channels, side, _ = maps.shape
    outputs, tiles, to = len(weight), side // TILE, _transforms(side, maps.dtype)
    values = torch.bmm(to.maps.expand(side, -1, -1), maps.permute(2, 3, 0, 1).reshape(side, side, -1))
    values = torch.bmm(to.maps.expand(POINTS, -1, -1), values.view(side, POINTS, -1).transpose(0, 1))
    values = torch.bmm(values.view(POINTS**2, -1, channels), kernels(weight))
    values = torch.bmm(to.back.expand(POINTS, -1, -1), values.view(POINTS, POINTS, -1))
    values = (to.back @ values.view(POINTS, -1)).view(TILE, TILE, tiles, tiles, rows, outputs)
    return values.permute(4, 2, 1, 3, 0, 5).reshape(rows, side, side, outputs).permute(0, 3, 1, 2) + bias[:, None, None]


class Convolution(nn.Conv2d):
    """A padded 3 × 3 convolution, by `winograd` where that is quicker."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__(inputs, outputs, 3, stride, padding=1)

    def forward(self, maps: Tensor) -> Tensor:
        fits = self.stride == (1, 1) and self.in_channels >= LEAST_CHANNELS and maps.shape[2] == maps.shape[3] in SIDES
        if not (fits and maps.is_cpu) or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling():
            return super().forward(maps)
        assert self.bias is not None
        return winograd(maps, self.weight, self.bias)
