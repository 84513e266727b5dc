"""Quicker CPU kernels for the paper's ConvNet. The rest of the package uses only these three names.

Convolution   a padded 3 × 3 `nn.Conv2d` that takes Winograd's method where that is quicker
fits          whether `features` computes these stages on these images
features      `stages(images)`, through C that is built for this machine
"""

from mdsdi.models.kernels.fused import features, fits
from mdsdi.models.kernels.winograd import Convolution

__all__ = ["Convolution", "features", "fits"]
