"""IB-IRM: Ahuja et al., "Invariance Principle Meets Information Bottleneck for Out-of-Distribution
Generalization", 2021."""

from dataclasses import dataclass

from mdsdi.methods import irm
from mdsdi.methods.base import Batch, Logs
from mdsdi.methods.shared.bottleneck import feature_variance
from mdsdi.methods.shared.restart import restart
from mdsdi.search import power, whole_power
from mdsdi.settings import Natural, NonNegative


@dataclass(frozen=True)
class Settings(irm.Settings):
    search = {**irm.Settings.search, "ib_lambda": power(10, -1, 5), "ib_warmup": whole_power(10, 0, 4)}

    ib_lambda: NonNegative = 100.0
    ib_warmup: Natural = 500


class IBIRM(irm.IRM):
    settings: Settings

    def loss(self, batch: Batch, step: int) -> Logs:
        settings, features = self.settings, self.backbone(batch.images)
        logits = self.classifier(features)
        risks = batch.domain_losses(logits)
        penalty, variance = self.penalty(logits, risks, batch), feature_variance(features, batch)
        irm_weight = settings.lambda_ if step >= settings.warmup else 1.0
        ib_weight = settings.ib_lambda if step >= settings.ib_warmup else 0.0
        loss = risks.mean() + irm_weight * penalty + ib_weight * variance
        return {"loss": loss, "risk": risks.mean(), "penalty": penalty, "variance": variance}

    def update(self, batch: Batch, step: int) -> Logs:
        if step == self.settings.ib_warmup:
            restart(self.optimizers["main"])
        return super().update(batch, step)
