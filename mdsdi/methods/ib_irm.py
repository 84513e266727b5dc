"""IB-IRM: Ahuja et al., "Invariance Principle Meets Information Bottleneck for Out-of-Distribution
Generalization", 2021."""

from dataclasses import dataclass

from torch import Tensor

from mdsdi.methods.base import Batch, Logs, Method
from mdsdi.methods.shared.bottleneck import feature_variance
from mdsdi.methods.shared.restart import restart
from mdsdi.methods.shared.settings import WarmupSettings
from mdsdi.methods.shared.warm_up import warm_up
from mdsdi.search import power, whole_power
from mdsdi.settings import Natural, NonNegative, Positive, overrides

TITLE = "IB-IRM"


@dataclass(frozen=True)
class Settings(WarmupSettings):
    min_batch_size = 2
    search = {**WarmupSettings.search, "ib_lambda": power(10, -1, 5), "ib_warmup": whole_power(10, 0, 4)}

    lambda_: NonNegative = 100.0
    ib_lambda: NonNegative = 100.0
    ib_warmup: Natural = warm_up(500)
    # The released weights outweigh the labels on a small network that starts at random.
    small_convnet_lambda_factor: Positive = overrides("small_convnet", "lambda", 1e-3, multiplies=True)
    small_convnet_ib_lambda_factor: Positive = overrides("small_convnet", "ib_lambda", 1e-3, multiplies=True)


def irm_penalty(logits: Tensor, batch: Batch) -> Tensor:
    """The product of the risk's slopes, by a scale on the logits, on two halves of each source."""
    slopes = batch.by_domain((logits.softmax(1) * logits).sum(1) - logits.gather(1, batch.labels[:, None])[:, 0])
    return (slopes[:, 0::2].mean(1) * slopes[:, 1::2].mean(1)).mean()


class IBIRM(Method[Settings]):
    def loss(self, batch: Batch, step: int) -> Logs:
        settings = self.settings
        features = self.backbone(batch.images)
        logits = self.classifier(features)
        risk = batch.domain_losses(logits).mean()
        penalty = irm_penalty(logits, batch)
        variance = feature_variance(features, batch)
        irm_weight = settings.lambda_ if step >= settings.warmup else 1.0
        ib_weight = settings.ib_lambda if step >= settings.ib_warmup else 0.0
        loss = risk + irm_weight * penalty + ib_weight * variance
        return {"loss": loss, "risk": risk, "penalty": penalty, "variance": variance}

    def update(self, batch: Batch, step: int) -> Logs:
        if step in (self.settings.warmup, self.settings.ib_warmup):
            restart(self.optimizers["main"])
        return super().update(batch, step)
