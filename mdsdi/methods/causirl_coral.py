"""CausIRL with CORAL: Chevalley et al., "Invariant Causal Mechanisms through Distribution Matching", 2022."""

from dataclasses import dataclass

from torch import Tensor

from mdsdi.methods.shared.discrepancy import moment_distance
from mdsdi.methods.shared.mixtures import MixtureMatching, MixtureSettings

TITLE = "CausIRL-CORAL"


@dataclass(frozen=True)
class Settings(MixtureSettings):
    pass


class CausIRLCORAL(MixtureMatching):
    def distance(self, first: Tensor, second: Tensor) -> Tensor:
        return moment_distance(first, second)
