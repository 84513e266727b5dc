"""A method of your own: ERM that also keeps each source's mean logits close to the overall mean.

Name it in params.yaml, as `own_methods: {logit_squeeze: examples/logit_squeeze.py}`.
"""

from dataclasses import dataclass

from mdsdi.methods.base import Batch, Logs, Method
from mdsdi.settings import MethodSettings, NonNegative


@dataclass(frozen=True)
class Settings(MethodSettings):
    min_sources = 2

    weight: NonNegative = 0.1


class LogitSqueeze(Method[Settings]):
    def loss(self, batch: Batch, step: int) -> Logs:
        logits = self(batch.images)
        risk = batch.domain_losses(logits).mean()
        spread = batch.by_domain(logits).mean(1).var(0).mean()
        return {"loss": risk + self.settings.weight * spread, "spread": spread}
