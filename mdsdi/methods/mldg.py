"""MLDG, first order: Li et al., "Learning to Generalize: Meta-Learning for Domain Generalization", 2018."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from mdsdi.methods.base import Batch, Logs, Method
from mdsdi.methods.shared import draws
from mdsdi.methods.shared.lookahead import accumulate, gradient, sign_step
from mdsdi.search import power
from mdsdi.settings import MethodSettings, NonNegative


@dataclass(frozen=True)
class Settings(MethodSettings):
    min_sources = 2
    search = {"beta": power(10, -1, 1)}

    beta: NonNegative = 1.0


class MLDG(Method[Settings]):
    def update(self, batch: Batch, step: int) -> Logs:
        images = batch.by_domain(batch.images)
        labels = batch.by_domain(batch.labels)
        weights = self.weights_of("main")
        beta = self.settings.beta
        losses = []
        for i, j in draws.ring(batch.sources):
            train_loss = F.cross_entropy(self(images[i]), labels[i])
            g = gradient(train_loss, weights)
            with sign_step(weights, g, self.task):
                test_loss = F.cross_entropy(self(images[j]), labels[j])
                h = gradient(test_loss, weights)
            accumulate(weights, g, 1 / batch.sources)
            accumulate(weights, h, beta / batch.sources)
            losses.append((train_loss + beta * test_loss).detach())
        self.step("main")
        return {"loss": torch.stack(losses).mean()}
