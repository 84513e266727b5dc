"""ANDMask: Parascandolo et al., "Learning Explanations That Are Hard to Vary", 2021."""

from dataclasses import dataclass

from torch import Tensor

from mdsdi.methods.shared.masking import MaskedGradient
from mdsdi.search import uniform
from mdsdi.settings import MethodSettings, Probability

TITLE = "ANDMask"


@dataclass(frozen=True)
class Settings(MethodSettings):
    min_sources = 2
    search = {"tau": uniform(0.5, 1)}

    tau: Probability = 1.0


class ANDMask(MaskedGradient[Settings]):
    def mask(self, gradients: Tensor) -> Tensor:
        # A sum is exact, where a mean could round to just below a `tau` of 1.
        votes = gradients.sign().sum(0).abs()
        return (votes >= self.settings.tau * len(gradients)).to(gradients.dtype)
