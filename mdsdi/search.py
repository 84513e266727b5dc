"""Random search: the distributions, and DomainBed's space for the backbones."""

from collections.abc import Callable, Mapping
from typing import Any

from numpy.random import RandomState

from mdsdi.util.seeds import stream

Distribution = Callable[[RandomState], Any]
Space = Mapping[str, Distribution]


def uniform(low: float, high: float) -> Distribution:
    return lambda random: float(random.uniform(low, high))


def power(base: float, low: float, high: float) -> Distribution:
    """base ** U(low, high)."""
    return lambda random: float(base ** random.uniform(low, high))


def whole_power(base: float, low: float, high: float) -> Distribution:
    """base ** U(low, high), rounded down."""
    return lambda random: int(base ** random.uniform(low, high))


def choice(*options: object) -> Distribution:
    return lambda random: options[random.randint(len(options))]


def backbone_space(kind: str, dataset: str) -> Space:
    if kind == "convnet":
        return {"lr": power(10, -4.5, -2.5), "batch_size": whole_power(2, 3, 9)}
    if kind == "frozen":
        return {"lr": power(10, -4, -2), "weight_decay": power(10, -6, -2), "dropout": choice(0.0, 0.1, 0.5)}
    if kind == "tuned":
        return {"lr": power(10, -4.5, -3.5), "weight_decay": power(10, -6, -2), "dropout": choice(0.0, 0.1, 0.5)}
    return {
        "lr": power(10, -5, -3.5),
        "batch_size": whole_power(2, 3, 5 if dataset == "domain_net" else 5.5),
        "weight_decay": power(10, -6, -2),
        "dropout": choice(0.0, 0.1, 0.5),
    }


def sample(space: Space, *names: object) -> dict[str, Any]:
    """One value for each key, seeded by `names` and the key, so that no draw moves another."""
    return {key: distribution(stream("search", *names, key)) for key, distribution in space.items()}
