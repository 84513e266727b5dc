"""IRM: Arjovsky et al., "Invariant Risk Minimization", 2019."""

from dataclasses import dataclass

from torch import Tensor

from mdsdi.methods.base import Batch
from mdsdi.methods.shared.penalty import WarmedUpPenalty
from mdsdi.methods.shared.settings import WarmupSettings
from mdsdi.settings import NonNegative


@dataclass(frozen=True)
class Settings(WarmupSettings):
    min_batch_size = 2

    lambda_: NonNegative = 100.0


class IRM(WarmedUpPenalty):
    def penalty(self, logits: Tensor, risks: Tensor, batch: Batch) -> Tensor:
        # A row's d CE(s·logits) / ds at s = 1, in closed form: its expected logit less its true one.
        slopes = (logits.softmax(1) * logits).sum(1) - logits.gather(1, batch.labels[:, None])[:, 0]
        slopes = batch.by_domain(slopes)
        return (slopes[:, 0::2].mean(1) * slopes[:, 1::2].mean(1)).mean()
