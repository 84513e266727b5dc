"""Risk plus the mean distance between the sources' features: the frame of CORAL and MMD."""

from torch import Tensor

from mdsdi.methods.base import Batch, Logs, Method
from mdsdi.methods.shared.precision import widened
from mdsdi.methods.shared.settings import AlignmentSettings


class Alignment(Method[AlignmentSettings]):
    def inner_products(self, features: Tensor) -> Tensor:
        """From [N, B, d] features, the [N, N] inner products of the statistics that are matched."""
        raise NotImplementedError

    def loss(self, batch: Batch, step: int) -> Logs:
        features = self.backbone(batch.images)
        risk = batch.domain_losses(self.classifier(features)).mean()
        # ‖a‖² + ‖b‖² - 2<a, b> cancels badly when domains are close.
        products = self.inner_products(widened(batch.by_domain(features)))
        pairs = batch.sources * (batch.sources - 1) / 2
        penalty = ((batch.sources * products.trace() - products.sum()) / pairs).to(risk.dtype)
        return {"loss": risk + self.settings.gamma * penalty, "risk": risk, "penalty": penalty}


def gram(features: Tensor) -> Tensor:
    """The inner products of all rows of [N, B, d], as [N·B, N·B]."""
    rows = features.flatten(0, 1)
    return rows @ rows.T


def block_means(pairwise: Tensor, domains: int) -> Tensor:
    """Average [N·B, N·B] within each pair of domains."""
    return pairwise.view(domains, -1, domains, len(pairwise) // domains).mean((1, 3))
