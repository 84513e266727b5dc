"""Risk plus the distance between two random mixtures of the sources: the frame of both forms of CausIRL."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mdsdi.methods.base import Batch, Logs, Method
from mdsdi.methods.shared import draws
from mdsdi.search import power
from mdsdi.settings import MethodSettings, NonNegative


@dataclass(frozen=True)
class MixtureSettings(MethodSettings):
    min_sources = 2
    min_batch_size = 2
    search = {"gamma": power(10, -1, 1)}

    gamma: NonNegative = 1.0


class MixtureMatching(Method[MixtureSettings]):
    def distance(self, first: Tensor, second: Tensor) -> Tensor:
        raise NotImplementedError

    def loss(self, batch: Batch, step: int) -> Logs:
        features = self.backbone(batch.images)
        risk = batch.domain_losses(self.classifier(features)).mean()
        sources = batch.by_domain(features)
        cuts = (draws.uniform(batch.sources) * sources.shape[1]).long().tolist()
        first = torch.cat([rows[:cut] for rows, cut in zip(sources, cuts, strict=True)])
        second = torch.cat([rows[cut:] for rows, cut in zip(sources, cuts, strict=True)])
        # Every source gives the second mixture a row, so only the first can be too small for a covariance.
        penalty = self.distance(first, second) if len(first) > 1 else risk.new_zeros(())
        return {"loss": risk + self.settings.gamma * penalty, "risk": risk, "penalty": penalty}
