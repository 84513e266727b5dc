"""SANDMask: Shahtalebi et al., "SAND-mask: An Enhanced Gradient Masking Strategy for the Discovery of Invariances
in Domain Generalization", 2021."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mdsdi.methods.shared.masking import MaskedGradient
from mdsdi.search import power, uniform
from mdsdi.settings import Fraction, MethodSettings, Positive

TITLE = "SANDMask"


@dataclass(frozen=True)
class Settings(MethodSettings):
    min_sources = 2
    search = {"tau": uniform(0, 1), "k": power(10, -3, 5)}

    # No agreement exceeds 1, so the released default of 1 masks every gradient.
    tau: Fraction = 0.5
    k: Positive = 10.0


class SANDMask(MaskedGradient[Settings]):
    def mask(self, gradients: Tensor) -> Tensor:
        excess = (gradients.sign().mean(0).abs() - self.settings.tau).clamp_min(0)
        variance = gradients.var(0).clamp_min(torch.finfo(gradients.dtype).tiny)
        return (self.settings.k * excess / variance).tanh()
