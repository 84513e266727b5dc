"""Settings that pairs of methods share."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from mdsdi.methods.shared.warm_up import warm_up
from mdsdi.search import choice, power, whole_power
from mdsdi.settings import (
    Count,
    Fraction,
    MethodSettings,
    Natural,
    NonNegative,
    Positive,
    learning_rate,
    overrides,
)


@dataclass(frozen=True)
class WarmupSettings(MethodSettings):
    min_sources = 2
    search = {"lambda": power(10, -1, 5), "warmup": whole_power(10, 0, 4)}

    lambda_: NonNegative = 1.0
    warmup: Natural = warm_up(500)


@dataclass(frozen=True)
class AlignmentSettings(MethodSettings):
    min_sources = 2
    search = {"gamma": power(10, -1, 1)}

    gamma: NonNegative = 1.0


@dataclass(frozen=True)
class AdversarySettings(MethodSettings):
    min_sources = 2
    search = {
        "lambda": power(10, -2, 2),
        "weight_decay": power(10, -6, -2),
        "steps": whole_power(2, 0, 3),
        "width": whole_power(2, 6, 10),
        "depth": choice(3, 4, 5),
        "dropout": choice(0.0, 0.1, 0.5),
        "grad_penalty": power(10, -2, 1),
        "beta1": choice(0.0, 0.5),
    }

    lambda_: NonNegative = 1.0
    generator_lr: Positive | None = learning_rate(None)
    discriminator_lr: Positive | None = learning_rate(None)
    weight_decay: NonNegative = 0.0
    steps: Count = 1
    width: Count = 256
    depth: Annotated[int, Field(ge=2)] = 3
    dropout: Fraction = 0.0
    grad_penalty: NonNegative = 0.0
    beta1: Fraction = 0.5
    # The backbone moves on every other step, which a short budget cannot spare.
    small_convnet_steps_factor: Count = overrides("small_convnet", "steps", 2, multiplies=True)
