"""Fish: Shi et al., "Gradient Matching for Domain Generalization", 2022."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from mdsdi.methods.base import Batch, Logs, Method
from mdsdi.methods.shared import draws
from mdsdi.search import choice
from mdsdi.settings import MethodSettings, Positive

TITLE = "Fish"


@dataclass(frozen=True)
class Settings(MethodSettings):
    min_sources = 2
    search = {"meta_step": choice(0.05, 0.1, 0.5)}

    meta_step: Positive = 0.5


class Fish(Method[Settings]):
    def update(self, batch: Batch, step: int) -> Logs:
        images = batch.by_domain(batch.images)
        labels = batch.by_domain(batch.labels)
        weights = [weight.detach() for weight in self.weights_of("main")]
        start = [weight.clone() for weight in weights]
        risks = []
        # The inner steps align the gradients of every pair of sources only on average over their order.
        for source in draws.permutation(batch.sources).tolist():
            risk = F.cross_entropy(self(images[source]), labels[source])
            self.descend(risk, "main")
            risks.append(risk.detach())
        torch._foreach_lerp_(weights, start, 1 - self.settings.meta_step)
        return {"loss": torch.stack(risks).mean()}
