"""CAD: Ruan et al., "Optimal Representations for Covariate Shift", 2022. It lowers I(Z; domain)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mdsdi.methods.shared.contrastive import BottleneckSettings, DomainBottleneck

TITLE = "CAD"


@dataclass(frozen=True)
class Settings(BottleneckSettings):
    pass


class CAD(DomainBottleneck):
    def candidates(self, labels: Tensor) -> Tensor:
        return labels.new_ones(len(labels), len(labels), dtype=torch.bool)
