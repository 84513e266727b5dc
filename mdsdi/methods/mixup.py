"""Inter-domain Mixup: Yan et al., "Improve Unsupervised Domain Adaptation with Mixup Training", 2020."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from mdsdi.methods.base import Batch, Method
from mdsdi.methods.shared import draws
from mdsdi.search import power
from mdsdi.settings import MethodSettings, Positive


@dataclass(frozen=True)
class Settings(MethodSettings):
    min_sources = 2
    search = {"alpha": power(10, -1, 1)}

    alpha: Positive = 0.2


class Mixup(Method[Settings]):
    def loss(self, batch: Batch, step: int) -> Tensor:
        images = batch.by_domain(batch.images)
        labels = batch.by_domain(F.one_hot(batch.labels, self.task.classes).to(images.dtype))
        mixes = [(i, j, draws.beta(self.settings.alpha)) for i, j in draws.ring(batch.sources)]

        def mixed(rows: Tensor) -> Tensor:
            return torch.cat([rows[j].lerp(rows[i], share) for i, j, share in mixes])

        # Cross-entropy is linear in the label, so one pass over all pairs gives the mean of their losses.
        return F.cross_entropy(self(mixed(images)), mixed(labels))
