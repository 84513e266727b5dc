"""CDANN: Li et al., "Deep Domain Generalization via Conditional Invariant Adversarial Networks", 2018."""

from dataclasses import dataclass

from torch import Tensor, nn

from mdsdi.methods.shared.adversary import Adversarial
from mdsdi.methods.shared.settings import AdversarySettings


@dataclass(frozen=True)
class Settings(AdversarySettings):
    pass


class CDANN(Adversarial):
    def build(self) -> None:
        super().build()
        self.class_embedding = nn.Embedding(self.task.classes, self.backbone.width)

    def discriminator_input(self, features: Tensor, labels: Tensor) -> Tensor:
        return features + self.class_embedding(labels)

    def pool(self, row_losses: Tensor, labels: Tensor) -> Tensor:
        class_sizes = (labels[:, None] == labels).sum(1)
        return (row_losses / (self.task.classes * class_sizes)).sum()
