"""The disk and the time that the missing runs will take."""

import time
from collections.abc import Callable
from functools import cache

import numpy as np
from rich import filesize
from threadpoolctl import threadpool_limits

from mdsdi.data.mnist import held_files
from mdsdi.data.recipe import recipe_for
from mdsdi.planning.cost import Shape, model_bytes, multiply_adds
from mdsdi.planning.status import RunStatus
from mdsdi.spec.catalogue import CATALOGUE
from mdsdi.spec.config import Config
from mdsdi.spec.runs import RunSpec
from mdsdi.util.machine import usable_cores, visible_gpus

SHARE_OF_MATMUL_RATE = 0.7
SAMPLE_SHARE = 5000 / 70_000


@cache
def _matmul_rate() -> float:
    """Multiply-adds a second on one core."""
    matrix, best = np.ones((768, 768), np.float32), float("inf")
    with threadpool_limits(1):
        for _ in range(8):
            start = time.perf_counter()
            matrix @ matrix
            best = min(best, time.perf_counter() - start)
    return len(matrix) ** 3 / best


def _modelled_seconds(spec: RunSpec, shape: Shape) -> float:
    return multiply_adds(spec, shape) / (SHARE_OF_MATMUL_RATE * _matmul_rate())


def _shape(status: RunStatus, config: Config) -> Shape | None:
    spec = status.run.spec
    if status.info:
        sizes, classes = dict[str, float](status.info.sizes), len(status.info.classes)
    elif spec.dataset in CATALOGUE:
        benchmark, recipe = CATALOGUE[spec.dataset], recipe_for(config, spec.dataset)
        sampled = recipe.digits == "sample" or (recipe.digits == "auto" and not held_files(recipe.root_path))
        share = SAMPLE_SHARE if sampled and not benchmark.only_held_out else 1
        sizes, classes = {domain: size * share for domain, size in benchmark.domains.items()}, benchmark.classes
    else:
        return None
    return Shape.of(spec, sizes, classes)


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} seconds"


def estimate(missing: list[RunStatus], config: Config, measure: bool) -> str:
    compute, gpus = config.compute, visible_gpus(config.compute.device)
    timer: Callable[[RunSpec, Shape], float] = _modelled_seconds
    basis = "from this CPU's matrix-multiply rate; `mdsdi plan --measure` times real steps, on a GPU too"
    workers = usable_cores()
    if measure:
        from mdsdi.training.stopwatch import Stopwatch

        timer, basis = Stopwatch(config).seconds, "from timed steps"
        workers = len(gpus) or max(1, usable_cores() // compute.threads)
    seconds, disk, unknown = 0.0, 0.0, set()
    one_of_each = {(run.stage.dataset, run.stage.test_env): run for run in missing}
    shapes = {place: _shape(run, config) for place, run in one_of_each.items()}
    for status in missing:
        spec, shape = status.run.spec, shapes[status.stage.dataset, status.stage.test_env]
        disk += model_bytes(spec)
        if shape is None:
            unknown.add(spec.dataset)
        else:
            seconds += timer(spec, shape)
    lines = [
        f"Disk: about {filesize.decimal(int(disk))} of models.",
        f"Time: about {_duration(seconds / min(workers, len(missing)))} with `mdsdi sweep` on {workers} "
        f"{'GPU' if measure and gpus else 'CPU worker'}(s), {basis}.",
    ]
    if unknown:
        lines.append(f"That leaves out {', '.join(sorted(unknown))}, whose size is known after `dvc repro download`.")
    return "\n".join(lines)
