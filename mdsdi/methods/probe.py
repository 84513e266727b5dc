"""The linear probe: logistic regression on frozen features of length 1. It is solved, and makes no steps."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from mdsdi.methods.base import Method
from mdsdi.settings import MethodSettings


@dataclass(frozen=True)
class Settings(MethodSettings):
    needs_features = True


class LinearProbe(Method[Any]):
    uses_labels: ClassVar[bool] = True
    uses_names: ClassVar[bool] = False

    def build(self) -> None:
        self.classifier = nn.Linear(self.task.channels, self.task.classes)

    def forward(self, features: Tensor) -> Tensor:
        return self.classifier(F.normalize(features, dim=1))
