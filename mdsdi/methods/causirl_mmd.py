"""CausIRL with MMD: Chevalley et al., "Invariant Causal Mechanisms through Distribution Matching", 2022."""

from dataclasses import dataclass

from torch import Tensor

from mdsdi.methods.shared.discrepancy import gaussian_mmd
from mdsdi.methods.shared.mixtures import MixtureMatching, MixtureSettings

TITLE = "CausIRL-MMD"
KERNEL_RATES = (0.001, 0.01, 0.1, 1, 10, 100, 1000)


@dataclass(frozen=True)
class Settings(MixtureSettings):
    pass


class CausIRLMMD(MixtureMatching):
    def distance(self, first: Tensor, second: Tensor) -> Tensor:
        return gaussian_mmd(first, second, KERNEL_RATES)
