"""The information bottleneck of IB-ERM and IB-IRM."""

from torch import Tensor

from mdsdi.methods.base import Batch


def feature_variance(features: Tensor, batch: Batch) -> Tensor:
    """The mean variance of a feature within a source, which stands in for the features' entropy."""
    return batch.by_domain(features).var(1).mean()
