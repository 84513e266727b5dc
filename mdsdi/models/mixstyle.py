"""MixStyle: Zhou et al., "Domain Generalization with MixStyle", 2021."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mdsdi.util.transfer import sent

EPSILON = 1e-6


@dataclass(frozen=True)
class StyleMixer:
    """Mixes the inputs of the stages `before`, each with probability `p`. Its draws are made on the CPU."""

    p: float
    alpha: float
    before: frozenset[int]

    def __call__(self, maps: Tensor, stage: int) -> Tensor:
        if stage not in self.before or float(torch.rand(())) >= self.p:
            return maps
        concentration = torch.full((len(maps), 1, 1, 1), self.alpha, dtype=torch.float64)
        own = torch.distributions.Beta(concentration, concentration).sample()
        partners = sent(torch.randperm(len(maps)), maps.device)
        return mix_styles(maps, partners, sent(own, maps.device, maps.dtype))


def mix_styles(maps: Tensor, partners: Tensor, own: Tensor) -> Tensor:
    """Give each row the share `own` of its channels' means and deviations, and the rest of its partner's."""
    variance, mean = torch.var_mean(maps.detach(), (2, 3), correction=int(maps[0, 0].numel() > 1), keepdim=True)
    deviation = (variance + EPSILON).sqrt()
    scale = torch.lerp(deviation[partners], deviation, own) / deviation
    return torch.addcmul(torch.lerp(mean[partners], mean, own) - mean * scale, maps, scale)
