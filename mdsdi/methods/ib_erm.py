"""IB-ERM: Ahuja et al., "Invariance Principle Meets Information Bottleneck for Out-of-Distribution
Generalization", 2021."""

from dataclasses import dataclass

import torch.nn.functional as F

from mdsdi.methods.base import Batch, Logs, Method
from mdsdi.methods.shared.bottleneck import feature_variance
from mdsdi.methods.shared.restart import restart
from mdsdi.methods.shared.warm_up import warm_up
from mdsdi.search import power, whole_power
from mdsdi.settings import MethodSettings, Natural, NonNegative, Positive, overrides

TITLE = "IB-ERM"


@dataclass(frozen=True)
class Settings(MethodSettings):
    min_batch_size = 2
    search = {"ib_lambda": power(10, -1, 5), "ib_warmup": whole_power(10, 0, 4)}

    ib_lambda: NonNegative = 100.0
    ib_warmup: Natural = warm_up(500)
    # The released weight outweighs the labels on a small network that starts at random.
    small_convnet_ib_lambda_factor: Positive = overrides("small_convnet", "ib_lambda", 1e-3, multiplies=True)


class IBERM(Method[Settings]):
    def loss(self, batch: Batch, step: int) -> Logs:
        features = self.backbone(batch.images)
        risk = F.cross_entropy(self.classifier(features), batch.labels)
        variance = feature_variance(features, batch)
        weight = self.settings.ib_lambda if step >= self.settings.ib_warmup else 0.0
        return {"loss": risk + weight * variance, "risk": risk, "variance": variance}

    def update(self, batch: Batch, step: int) -> Logs:
        if step == self.settings.ib_warmup:
            restart(self.optimizers["main"])
        return super().update(batch, step)
