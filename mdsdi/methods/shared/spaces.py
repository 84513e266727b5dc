"""Distributions for the methods' search spaces."""

from mdsdi.search import Distribution


def whole_uniform(low: float, high: float) -> Distribution:
    """U(low, high), rounded down."""
    return lambda random: int(random.uniform(low, high))
