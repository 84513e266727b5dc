"""DANN: Ganin et al., "Domain-Adversarial Training of Neural Networks", 2016."""

from dataclasses import dataclass

from torch import Tensor

from mdsdi.methods.shared.adversary import Adversarial
from mdsdi.methods.shared.settings import AdversarySettings


@dataclass(frozen=True)
class Settings(AdversarySettings):
    pass


class DANN(Adversarial):
    def discriminator_input(self, features: Tensor, labels: Tensor) -> Tensor:
        return features

    def pool(self, row_losses: Tensor, labels: Tensor) -> Tensor:
        return row_losses.mean()
