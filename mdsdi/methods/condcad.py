"""CondCAD: Ruan et al., "Optimal Representations for Covariate Shift", 2022. It lowers I(Z; domain | class)."""

from dataclasses import dataclass

from torch import Tensor

from mdsdi.methods.shared.contrastive import BottleneckSettings, DomainBottleneck

TITLE = "CondCAD"


@dataclass(frozen=True)
class Settings(BottleneckSettings):
    pass


class CondCAD(DomainBottleneck):
    def candidates(self, labels: Tensor) -> Tensor:
        return labels[:, None] == labels
