"""The MNIST-ConvNet of Gulrajani and Lopez-Paz (2020). The paper's has width 64."""

from math import gcd

from torch import nn

from mdsdi.models.kernels import Convolution
from mdsdi.models.layers import GROUPS, GlobalAverage


def convnet(channels: int, width: int) -> tuple[nn.Sequential, int]:
    """The stages, and the number of features."""

    # The last block keeps two channels or more in a group: the average of one normalised alone is a constant.
    groups = gcd(GROUPS, width)

    def block(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
        return nn.Sequential(Convolution(inputs, outputs, stride), nn.ReLU(inplace=True), nn.GroupNorm(groups, outputs))

    wide = 2 * width
    blocks = [block(channels, width), block(width, wide, stride=2), block(wide, wide), block(wide, wide)]
    return nn.Sequential(*blocks, GlobalAverage()), wide
