"""ARM: Zhang et al., "Adaptive Risk Minimization: Learning to Adapt to Domain Shift", 2021."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mdsdi.methods.base import Batch, Method
from mdsdi.settings import Count, MethodSettings, overrides

CONTEXT_WIDTH = 64


@dataclass(frozen=True)
class Settings(MethodSettings):
    needs_pixels = True

    resnet_batch_size: Count | None = overrides("resnet", "batch_size", 8)
    as_released: bool = False


class ARM(Method[Settings]):
    reads_whole_batch = True

    def build(self) -> None:
        self.backbone = self.task.make_backbone(self.task.channels + 1)
        self.classifier = nn.Linear(self.backbone.width, self.task.classes)
        # BatchNorm would cancel a bias in the layer before it.
        self.context = nn.Sequential(
            nn.Conv2d(self.task.channels, CONTEXT_WIDTH, 5, padding=2, bias=False),
            nn.BatchNorm2d(CONTEXT_WIDTH),
            nn.ReLU(inplace=True),
            nn.Conv2d(CONTEXT_WIDTH, CONTEXT_WIDTH, 5, padding=2, bias=False),
            nn.BatchNorm2d(CONTEXT_WIDTH),
            nn.ReLU(inplace=True),
            nn.Conv2d(CONTEXT_WIDTH, 1, 5, padding=2),
        ).requires_grad_(not self.settings.as_released)

    def forward(self, images: Tensor, groups: int = 1) -> Tensor:
        hidden = self.context[:-1](images.to(memory_format=torch.channels_last))
        # The last layer is linear, so it can follow the group's mean and run once a group.
        contexts = self.context[-1](hidden.unflatten(0, (groups, -1)).mean(1))
        joined = torch.cat([images, contexts.repeat_interleave(len(images) // groups, 0)], 1)
        return self.classifier(self.backbone(joined))

    def loss(self, batch: Batch, step: int) -> Tensor:
        return F.cross_entropy(self(batch.images, batch.sources), batch.labels)
