"""CORAL: Sun and Saenko, "Deep CORAL: Correlation Alignment for Deep Domain Adaptation", 2016."""

from dataclasses import dataclass

from torch import Tensor

from mdsdi.methods.shared.alignment import Alignment, block_means, gram
from mdsdi.methods.shared.settings import AlignmentSettings


@dataclass(frozen=True)
class Settings(AlignmentSettings):
    min_batch_size = 2


class CORAL(Alignment):
    def inner_products(self, features: Tensor) -> Tensor:
        domains, rows, width = features.shape
        means = features.mean(1)
        # <AᵀA, BᵀB> = ‖ABᵀ‖², so no d×d covariance matrix is built.
        squares = block_means(gram(features - means[:, None]).square(), domains)
        return means @ means.T / width + squares * (rows / (rows - 1) / width) ** 2
