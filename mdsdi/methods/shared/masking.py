"""A step on the mean gradient, masked where the sources disagree: the frame of ANDMask and SANDMask."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mdsdi.methods.base import Batch, Logs, Method, S
from mdsdi.methods.shared.lookahead import accumulate, gradient

EPSILON = 1e-10


class MaskedGradient(Method[S]):
    def mask(self, gradients: Tensor) -> Tensor:
        """From the sources' [N, ...] gradients of one weight, how much of each entry to keep."""
        raise NotImplementedError

    def update(self, batch: Batch, step: int) -> Logs:
        weights = self.weights_of("main")
        risks = []
        by_source = []
        for images, labels in zip(batch.by_domain(batch.images), batch.by_domain(batch.labels), strict=True):
            risk = F.cross_entropy(self(images), labels)
            by_source.append(gradient(risk, weights))
            risks.append(risk.detach())
        masked = []
        kept = []
        for gradients in map(torch.stack, zip(*by_source, strict=True)):
            mask = self.mask(gradients)
            # Each layer's gradient is scaled up by as much as its mask took away.
            masked.append(mask * gradients.mean(0) / (mask.mean() + EPSILON))
            kept.append(mask.sum())
        accumulate(weights, masked, 1)
        self.step("main")
        entries = sum(weight.numel() for weight in weights)
        return {"loss": torch.stack(risks).mean(), "kept": torch.stack(kept).sum() / entries}
