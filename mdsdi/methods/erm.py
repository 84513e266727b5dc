"""ERM: empirical risk minimisation (Vapnik, 1998) on the pooled sources."""

import torch.nn.functional as F
from torch import Tensor

from mdsdi.methods.base import Batch, Method
from mdsdi.settings import MethodSettings


class ERM(Method[MethodSettings]):
    def loss(self, batch: Batch, step: int) -> Tensor:
        return F.cross_entropy(self(batch.images), batch.labels)
