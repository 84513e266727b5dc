"""EQRM: Eastwood et al., "Probable Domain Generalization via Quantile Risk Minimization", 2022."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.special import ndtr

from mdsdi.methods.base import Batch, Logs, Method
from mdsdi.methods.shared.precision import widened
from mdsdi.methods.shared.restart import restart
from mdsdi.methods.shared.warm_up import warm_up
from mdsdi.search import power, uniform, whole_power
from mdsdi.settings import MethodSettings, Natural, Positive

TITLE = "EQRM"
BISECTIONS = 32
# Equal risks would leave the kernels no width.
SMALLEST_VARIANCE = 1e-20


@dataclass(frozen=True)
class Settings(MethodSettings):
    min_sources = 2
    search = {"quantile": uniform(0.5, 0.99), "warmup": whole_power(10, 2.5, 3.5), "late_lr": power(10, -7, -5)}

    quantile: Annotated[float, Field(gt=0, lt=1)] = 0.75
    warmup: Natural = warm_up(2500)
    late_lr: Positive | None = 1e-6
    as_released: bool = False


def smoothed_quantile(risks: Tensor, level: float, as_released: bool) -> Tensor:
    """A quantile of the Gaussian kernel density estimate of the risks."""
    bandwidth = 1.06 * len(risks) ** -0.2 * risks.var().clamp_min(SMALLEST_VARIANCE).sqrt()
    # The mixture's quantile lies between those of its lowest and its highest kernel.
    low = risks.amin() + NormalDist().inv_cdf(level) * bandwidth
    span = risks.amax() - risks.amin()
    with torch.no_grad():
        share = torch.full_like(span, 0.5)
        for halving in range(2, BISECTIONS + 2):
            share -= 0.5**halving * (ndtr((low + share * span - risks) / bandwidth).mean() - level).sign()
    root = low + share * span
    if as_released:
        return root
    # The bisection has no useful gradient. A Newton step from its root has that of the true quantile.
    scores = (root.detach() - risks) / bandwidth
    density = (-scores.square() / 2).exp().mean() / (bandwidth * math.sqrt(2 * math.pi))
    return root.detach() - (ndtr(scores).mean() - level) / density.detach()


class EQRM(Method[Settings]):
    def loss(self, batch: Batch, step: int) -> Logs:
        settings = self.settings
        risks = batch.domain_losses(self(batch.images))
        if step < settings.warmup:
            return {"loss": risks.mean(), "risk": risks.mean()}
        quantile = smoothed_quantile(widened(risks), settings.quantile, settings.as_released)
        return {"loss": quantile.to(risks.dtype), "risk": risks.mean()}

    def update(self, batch: Batch, step: int) -> Logs:
        if step == self.settings.warmup:
            restart(self.optimizers["main"], self.settings.late_lr)
        return super().update(batch, step)
