"""RDM: Nguyen et al., "Domain Generalisation via Risk Distribution Matching", 2024."""

from dataclasses import dataclass

import torch.nn.functional as F

from mdsdi.methods.base import Batch, Logs, Method
from mdsdi.methods.shared.discrepancy import gaussian_mmd
from mdsdi.methods.shared.restart import restart
from mdsdi.methods.shared.spaces import whole_uniform
from mdsdi.methods.shared.warm_up import warm_up
from mdsdi.search import uniform
from mdsdi.settings import Count, MethodSettings, Natural, NonNegative, Positive, overrides

TITLE = "RDM"
KERNEL_RATES = (0.0001, 0.001, 0.01, 0.1, 1, 10, 100, 1000)


@dataclass(frozen=True)
class Settings(MethodSettings):
    min_sources = 2
    min_batch_size = 2
    search = {
        "lambda": uniform(0.1, 10),
        "variance_weight": uniform(0.001, 0.007),
        "warmup": whole_uniform(800, 2700),
        "late_lr": uniform(8e-6, 2e-5),
        "resnet_batch_size": whole_uniform(70, 100),
    }

    lambda_: NonNegative = 5.0
    variance_weight: NonNegative = 0.004
    warmup: Natural = warm_up(1500)
    late_lr: Positive | None = 1.5e-5
    resnet_batch_size: Count | None = overrides("resnet", "batch_size", 88)
    # The released weight and late rate suit a pretrained ResNet.
    small_convnet_lambda_factor: Positive = overrides("small_convnet", "lambda", 0.01, multiplies=True)
    small_convnet_late_lr: Positive | None = overrides("small_convnet", "late_lr", 3e-3)


class RDM(Method[Settings]):
    def loss(self, batch: Batch, step: int) -> Logs:
        settings = self.settings
        losses = F.cross_entropy(self(batch.images), batch.labels, reduction="none")
        by_source = batch.by_domain(losses)
        worst = by_source.index_select(0, by_source.mean(1).argmax(0, keepdim=True))[0]
        penalty = gaussian_mmd(worst[:, None], losses[:, None], KERNEL_RATES)
        loss = risk = losses.mean()
        variance = losses.var() + worst.var()
        if step >= settings.warmup:
            loss = risk + settings.lambda_ * penalty + settings.variance_weight * variance
        return {"loss": loss, "risk": risk, "penalty": penalty, "variance": variance}

    def update(self, batch: Batch, step: int) -> Logs:
        if step == self.settings.warmup:
            restart(self.optimizers["main"], self.settings.late_lr)
        return super().update(batch, step)
