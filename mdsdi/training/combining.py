"""One model from several finished runs: DiWA's soups, and the ensemble of averages."""

from collections.abc import Callable, Sequence
from pathlib import Path

from mdsdi.spec.runs import MODEL_FILE, read_result
from mdsdi.training.averaging import merged_mean
from mdsdi.training.checkpoint import Weights
from mdsdi.training.loop import DivergedError
from mdsdi.training.saved_model import read_model
from mdsdi.training.selection import by_validation


def soup(
    order: Sequence[int], weights_of: Callable[[int], Weights], judge: Callable[[Weights], float] | None = None
) -> tuple[Weights, list[int]]:
    """The mean of the members' weights, and who is in it. With a `judge`, one stays only if the mean is no worse."""
    mean = weights_of(order[0])
    kept = [order[0]]
    best = judge(mean) if judge else 0
    for member in order[1:]:
        candidate = merged_mean(mean, weights_of(member), 1 / (len(kept) + 1))
        if (score := judge(candidate) if judge else 0) >= best:
            mean = candidate
            best = score
            kept = [*kept, member]
    return mean, sorted(kept)


def combine(recipe: str, folders: Sequence[Path], judge: Callable[[Weights], float]) -> tuple[Weights, list[int]]:
    """A soup leaves out a member that diverged. An ensemble has a fixed size, and diverges with it."""
    results = [read_result(folder) for folder in folders]
    sound = [number for number, result in enumerate(results) if result.status == "finished"]
    if not sound or (recipe == "eoa" and len(sound) < len(results)):
        raise DivergedError(min(result.diverged_at for result in results if result.diverged_at))

    def weights_of(number: int) -> Weights:
        return read_model(folders[number] / MODEL_FILE)[1]

    if recipe == "eoa":
        return {f"members.{n}.{name}": tensor for n in sound for name, tensor in weights_of(n).items()}, sound
    if recipe == "diwa":
        return soup(sound, weights_of)
    return soup(sorted(sound, key=lambda n: by_validation(results[n].history).merit, reverse=True), weights_of, judge)
