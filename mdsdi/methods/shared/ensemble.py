"""Several trained methods that predict as one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mdsdi.methods.base import Method


class Ensemble(Method[Any]):
    """The mean of the members' logits. It does not train."""

    def __init__(self, members: Sequence[Method[Any]]) -> None:
        super().__init__(members[0].task, members[0].settings)
        self.members = nn.ModuleList(members)
        self.reads_whole_batch = members[0].reads_whole_batch  # type: ignore[misc]

    def build(self) -> None:
        """The members are its only parts."""

    def forward(self, images: Tensor) -> Tensor:
        return torch.stack([member(images) for member in self.members]).mean(0)
