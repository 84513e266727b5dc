"""What can be laid over any method, by a suffix to its name: `mdsdi_swad`, `coral_diwa`. Alone, a suffix wraps ERM."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from mdsdi.settings import Count, NonNegative, Positive, Probability

# Each suffix, with the name that tables print.
WRAPPERS = {
    "mixstyle": "MixStyle",
    "swad": "SWAD",
    "diwa": "DiWA",
    "diwa_greedy": "DiWA (greedy)",
    "eoa": "EoA",
    "adapt": "Adapted (saw the test images)",
    "t3a": "T3A (saw the test images)",
}
# These fit a finished run's last layer to the held-out images, without their labels.
ADAPTATIONS = ("adapt", "t3a")
# These train nothing, and make their model from other runs.
RECIPES = ("diwa", "diwa_greedy", "eoa", *ADAPTATIONS)
Members = Annotated[int, Field(ge=2, le=1000)]


@dataclass(frozen=True)
class MixStyle:
    """Zhou et al., "Domain Generalization with MixStyle", 2021."""

    p: Probability = 0.5
    alpha: Positive = 0.1


@dataclass(frozen=True)
class Swad:
    """Cha et al., "SWAD: Domain Generalization by Seeking Flat Minima", 2021: its N_s, N_e and r - 1."""

    optimum_patience: Count = 3
    overfit_patience: Count = 6
    tolerance: NonNegative = 0.3


@dataclass(frozen=True)
class Diwa:
    """Ramé et al., "Diverse Weight Averaging for Out-of-Distribution Generalization", 2022."""

    members: Members = 20
    probe_lr: Positive = 1e-3


@dataclass(frozen=True)
class Eoa:
    """Arpit et al., "Ensemble of Averages", 2022."""

    members: Members = 6


def unwrap(name: str, known: Collection[str]) -> tuple[str, list[str]]:
    """The method and its wrappers. A name that is `known` is never taken apart."""
    if name in known:
        return name, []
    for suffix in WRAPPERS:
        if name == suffix or name.endswith(f"_{suffix}"):
            method, inner = unwrap(name.removesuffix(suffix).removesuffix("_") or "erm", known)
            return (method, [*inner, suffix]) if method in known else (name, [])
    return name, []
