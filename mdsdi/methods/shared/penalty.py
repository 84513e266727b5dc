"""Risk plus a penalty whose weight jumps after a warm-up: the frame of IRM and VREx."""

from torch import Tensor

from mdsdi.methods.base import Batch, Logs, Method
from mdsdi.methods.shared.settings import WarmupSettings


class WarmedUpPenalty(Method[WarmupSettings]):
    def penalty(self, logits: Tensor, risks: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError

    def loss(self, batch: Batch, step: int) -> Logs:
        logits = self(batch.images)
        risks = batch.domain_losses(logits)
        penalty = self.penalty(logits, risks, batch)
        weight = self.settings.lambda_ if step >= self.settings.warmup else 1.0
        return {"loss": risks.mean() + weight * penalty, "risk": risks.mean(), "penalty": penalty}

    def update(self, batch: Batch, step: int) -> Logs:
        if step == self.settings.warmup:
            # Adam's moments are on the old scale of the gradient.
            self.optimizers["main"].state.clear()
        return super().update(batch, step)
