"""Several candidates of a comparison that predict as one."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mdsdi.methods.base import Method, Task
from mdsdi.models.average import Member
from mdsdi.settings import MethodSettings


class Average(Method[MethodSettings]):
    """The mean of linear heads' logits is one linear layer on all their features, so it adapts as any model does."""

    def __init__(self, task: Task, members: Sequence[Member]) -> None:
        super().__init__(task, MethodSettings())
        self.members = nn.ModuleList(members)
        self.classifier = nn.Linear(sum(member.backbone.width for member in members), task.classes)

    def build(self) -> None:
        """Its parts are given."""

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(torch.cat([member(images) for member in self.members], 1))
