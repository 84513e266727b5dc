"""SWAD (Cha et al., 2021): the mean of every step's weights, from the first optimum to the start of overfitting.

A segment is the steps between two validations, and its loss that of the weights at its end.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from torch import nn

from mdsdi.spec.method_names import Swad
from mdsdi.training.averaging import add_to_mean, merged_mean
from mdsdi.training.checkpoint import TrainingState, Weights

OPEN = "swad-open"
MEAN = "swad-mean"
WAITING = "swad-segment-"


class Window(NamedTuple):
    """Segments by index. Those up to `sure` belong whatever follows, and `over` says that `last` is final."""

    first: int
    sure: int
    last: int
    over: bool


def find_window(losses: Sequence[float], settings: Swad) -> Window | None:
    """The paper's Algorithm 1. None until an optimum has lasted."""
    span = settings.optimum_patience
    optima = (index for index in range(len(losses) - span + 1) if losses[index] == min(losses[index : index + span]))
    if (first := next(optima, None)) is None:
        return None
    threshold = (1 + settings.tolerance) * fmean(losses[first : first + span])
    sure = first
    for index in range(first, len(losses)):
        if losses[index] <= threshold:
            sure = index
        elif index - sure >= settings.overfit_patience and index >= first + span:
            return Window(first, sure, sure, True)
    return Window(first, sure, len(losses) - 1, False)


class DenseAverage:
    """Its sums are kept in `state`, so that a checkpoint holds them."""

    def __init__(self, settings: Swad, state: TrainingState) -> None:
        self.settings = settings
        self.state = state

    @property
    def window(self) -> Window | None:
        return find_window([entry.loss for entry in self.state.history if not entry.window], self.settings)

    @property
    def over(self) -> bool:
        return bool((window := self.window) and window.over)

    def _steps_before(self, segment: int) -> int:
        return self.state.history[segment - 1].step if segment else 0

    def after_step(self, method: nn.Module) -> None:
        count = self.state.step - self._steps_before(len(self.state.history))
        self.state.kept[OPEN] = add_to_mean(self.state.kept.get(OPEN), method, count)

    def after_validation(self) -> None:
        kept = self.state.kept
        newest = len(self.state.history) - 1
        kept[f"{WAITING}{newest}"] = {name: tensor.cpu() for name, tensor in kept.pop(OPEN).items()}
        if window := self.window:
            self._fold(window.first, window.sure)
        else:
            kept.pop(f"{WAITING}{newest - self.settings.optimum_patience}", None)

    def _fold(self, first: int, last: int) -> None:
        kept = self.state.kept
        for segment in range(last + 1):
            if (weights := kept.pop(f"{WAITING}{segment}", None)) is not None and segment >= first:
                start = self._steps_before(segment)
                end = self.state.history[segment].step
                kept[MEAN] = merged_mean(kept.get(MEAN), weights, (end - start) / (end - self._steps_before(first)))

    def finish(self) -> tuple[Weights, tuple[int, int]]:
        """The mean and its first and last step. Where the loss never stopped falling, it is the last segment's."""
        newest = len(self.state.history) - 1
        first, _, last, _ = self.window or Window(newest, newest, newest, False)
        self._fold(first, last)
        return self.state.kept[MEAN], (self._steps_before(first) + 1, self.state.history[last].step)
