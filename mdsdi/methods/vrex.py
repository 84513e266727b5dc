"""VREx: Krueger et al., "Out-of-Distribution Generalization via Risk Extrapolation", 2021."""

from dataclasses import dataclass

from torch import Tensor

from mdsdi.methods.base import Batch
from mdsdi.methods.shared.penalty import WarmedUpPenalty
from mdsdi.methods.shared.settings import WarmupSettings
from mdsdi.settings import NonNegative


@dataclass(frozen=True)
class Settings(WarmupSettings):
    lambda_: NonNegative = 10.0


class VREx(WarmedUpPenalty):
    def penalty(self, logits: Tensor, risks: Tensor, batch: Batch) -> Tensor:
        return risks.var(correction=0)
