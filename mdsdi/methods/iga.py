"""IGA: Koyama and Yamaguchi, "Out-of-Distribution Generalization with Maximal Invariant Predictor", 2020."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from mdsdi.methods.base import Batch, Logs, Method
from mdsdi.search import power
from mdsdi.settings import MethodSettings, NonNegative, Positive, overrides

TITLE = "IGA"


@dataclass(frozen=True)
class Settings(MethodSettings):
    min_sources = 2
    search = {"lambda": power(10, 1, 5)}

    lambda_: NonNegative = 1000.0
    # The released weight outweighs the labels on a small network that starts at random.
    small_convnet_lambda_factor: Positive = overrides("small_convnet", "lambda", 1e-6, multiplies=True)

    def second_order(self) -> bool:
        return True


class IGA(Method[Settings]):
    def loss(self, batch: Batch, step: int) -> Logs:
        weights = self.weights_of("main")
        risks = []
        gradients = []
        for images, labels in zip(batch.by_domain(batch.images), batch.by_domain(batch.labels), strict=True):
            risks.append(F.cross_entropy(self(images), labels))
            parts = torch.autograd.grad(risks[-1], weights, create_graph=True)
            gradients.append(torch.cat([part.flatten() for part in parts]))
        risk = torch.stack(risks).mean()
        by_source = torch.stack(gradients)
        penalty = (by_source - by_source.mean(0)).square().sum()
        return {"loss": risk + self.settings.lambda_ * penalty, "risk": risk, "penalty": penalty}
