"""MMD: Li et al., "Domain Generalization with Adversarial Feature Learning", 2018, as DomainBed reduces it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mdsdi.methods.shared.alignment import Alignment, block_means, gram
from mdsdi.methods.shared.settings import AlignmentSettings
from mdsdi.settings import Count, overrides

KERNEL_RATES = (0.001, 0.01, 0.1, 1, 10, 100, 1000)


@dataclass(frozen=True)
class Settings(AlignmentSettings):
    # The estimate has a term in 1 / batch size, which in a small batch only collapsed features avoid.
    small_convnet_batch_size: Count | None = overrides("small_convnet", "batch_size", 64)


class MMD(Alignment):
    def inner_products(self, features: Tensor) -> Tensor:
        products = gram(features)
        norms = products.diagonal()
        distances = (norms[:, None] + norms - 2 * products).clamp_min(0)
        kernel = torch.stack([(-rate * distances).exp() for rate in KERNEL_RATES]).sum(0)
        return block_means(kernel, len(features))
