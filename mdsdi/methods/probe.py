"""The linear probe: logistic regression on frozen features of length 1. It is solved, and makes no steps."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from mdsdi.methods.base import Method
from mdsdi.settings import MethodSettings, Positive


@dataclass(frozen=True)
class Settings(MethodSettings):
    """`strength` is scikit-learn's C. None chooses it by holding out sources."""

    needs_features = True

    strength: Positive | None = None


class LinearProbe(Method[Any]):
    def build(self) -> None:
        self.classifier = nn.Linear(self.task.channels, self.task.classes)

    def forward(self, features: Tensor) -> Tensor:
        return self.classifier(F.normalize(features, dim=1))
