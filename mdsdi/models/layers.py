"""What the ConvNet, its kernels and the ResNets share."""

from torch import Tensor, nn

GROUPS = 8  # of the ConvNet's GroupNorm


class GlobalAverage(nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        return nn.functional.adaptive_avg_pool2d(maps, 1).flatten(1)
