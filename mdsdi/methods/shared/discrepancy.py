"""Distances between two sets of rows, which may differ in size."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mdsdi.methods.shared.precision import widened


def gaussian_mmd(first: Tensor, second: Tensor, rates: Sequence[float]) -> Tensor:
    """The squared MMD under the sum of the kernels exp(-rate·‖a - b‖²)."""
    # ‖a‖² + ‖b‖² - 2<a, b> cancels badly for close rows, and the large rates magnify the error.
    rows = widened(torch.cat([first, second]))
    products = rows @ rows.T
    norms = products.diagonal()
    distances = (norms[:, None] + norms - 2 * products).clamp_min(0)
    kernel = torch.stack([(-rate * distances).exp() for rate in rates]).sum(0)
    cut = len(first)
    return (kernel[:cut, :cut].mean() + kernel[cut:, cut:].mean() - 2 * kernel[:cut, cut:].mean()).to(first.dtype)


def moment_distance(first: Tensor, second: Tensor) -> Tensor:
    """The mean squared difference of the means, plus that of the covariances."""

    def covariance(rows: Tensor) -> Tensor:
        centred = rows - rows.mean(0)
        return centred.T @ centred / (len(rows) - 1)

    return (first.mean(0) - second.mean(0)).square().mean() + (covariance(first) - covariance(second)).square().mean()
