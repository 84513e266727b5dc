"""Random draws. They are made on the CPU, so they are the same on every device and never wait for one."""

import torch
from torch import Tensor


def permutation(count: int) -> Tensor:
    return torch.randperm(count)


def uniform(count: int) -> Tensor:
    return torch.rand(count)


def beta(alpha: float) -> float:
    concentration = torch.tensor(alpha, dtype=torch.float64)
    return float(torch.distributions.Beta(concentration, concentration).sample())


def ring(domains: int) -> list[tuple[int, int]]:
    """The domains in random order, each paired with the next and the last with the first."""
    order = permutation(domains).tolist()
    return list(zip(order, order[1:] + order[:1], strict=True))
