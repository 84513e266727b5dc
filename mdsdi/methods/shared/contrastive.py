"""Risk plus a contrastive domain bottleneck: the frame of CAD and CondCAD."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from mdsdi.methods.base import Batch, Logs, Method
from mdsdi.search import choice
from mdsdi.settings import MethodSettings, NonNegative, Positive

BASE_TEMPERATURE = 0.07


@dataclass(frozen=True)
class BottleneckSettings(MethodSettings):
    min_sources = 2
    search = {"lambda": choice(1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0), "temperature": choice(0.05, 0.1)}

    lambda_: NonNegative = 0.1
    temperature: Positive = 0.1


def logsumexp_among(scores: Tensor, members: Tensor) -> Tensor:
    # A finite filler keeps a row without members, and its gradient, free of NaN.
    return scores.masked_fill(~members, torch.finfo(scores.dtype).min).logsumexp(1)


class DomainBottleneck(Method[BottleneckSettings]):
    def candidates(self, labels: Tensor) -> Tensor:
        """For each row, the rows that it may take as its neighbour: booleans, [N·B, N·B]."""
        raise NotImplementedError

    def penalty(self, features: Tensor, batch: Batch) -> Tensor:
        """-log P(a row's neighbour is from another source), over the rows that have such a candidate."""
        temperature = self.settings.temperature
        scores = features @ features.T / temperature
        itself = torch.eye(len(features), dtype=torch.bool, device=features.device)
        candidates = self.candidates(batch.labels) & ~itself
        foreign = candidates & (batch.domains[:, None] != batch.domains)
        surprise = logsumexp_among(scores, candidates) - logsumexp_among(scores, foreign)
        counted = foreign.any(1)
        return temperature / BASE_TEMPERATURE * surprise.where(counted, 0).sum() / counted.sum().clamp_min(1)

    def loss(self, batch: Batch, step: int) -> Logs:
        features = self.backbone(batch.images)
        risk = F.cross_entropy(self.classifier(features), batch.labels)
        penalty = self.penalty(features, batch)
        return {"loss": risk + self.settings.lambda_ * penalty, "risk": risk, "penalty": penalty}
