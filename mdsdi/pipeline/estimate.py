"""The disk and the time that the missing runs will take."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from threadpoolctl import threadpool_limits

from mdsdi.config import Config
from mdsdi.data.catalogue import CATALOGUE
from mdsdi.data.mnist import held_files
from mdsdi.data.recipe import recipe_for
from mdsdi.methods import lookup
from mdsdi.pipeline.sweep import Standing
from mdsdi.runs import BackboneSpec, RunSpec
from mdsdi.training.launch import usable_cores, visible_gpus

# torchvision's figures: billions of multiply-adds at 224 pixels, and millions of weights without the last layer.
RESNET_SIZES = {
    "resnet18": (1.81, 11.2),
    "resnet34": (3.66, 21.3),
    "resnet50": (4.09, 23.5),
    "resnet101": (7.80, 42.5),
    "resnet152": (11.51, 58.1),
}
# Forward-backward passes through a backbone in one step, where that is not 1.
PASSES = {"mldg": 2, "sagnet": 2, "dann": 2 / 3, "cdann": 2 / 3, "erm_two_backbones": 2}
ABLATION_PASSES = {"di": 1, "ds": 1, "di_meta": 3, "ds_meta": 3, "dsdi_no_meta": 2, "dsdi_meta": 6}
MDSDI_PASSES = 13 / 3
ARM_CONTEXT_PER_PIXEL = 25 * 64 * 66
# Normalisation and activations cost about this many multiply-adds for each value that a ConvNet layer puts out.
ELEMENTWISE_COST = 130
SHARE_OF_MATMUL_RATE = 0.7
SAMPLE_SHARE = 5000 / 70_000


@dataclass(frozen=True)
class Shape:
    """What a run's cost depends on, besides its spec."""

    sources: int
    classes: int
    validation_images: float
    test_images: float


def _backbones(spec: RunSpec) -> int:
    one_branch = spec.method in ("di", "ds", "di_meta", "ds_meta")
    return 2 if spec.method == "erm_two_backbones" or (spec.method in lookup.ABLATIONS and not one_branch) else 1


def _size(backbone: BackboneSpec) -> tuple[float, float]:
    """Multiply-adds for one image, and weights. An architecture that is not listed counts as ResNet-50."""
    pixels = backbone.image_size**2
    if width := backbone.width:
        weights = 9.0 * (3 * width + 10 * width**2)
        return pixels * (27 * width + 22.5 * width**2 + 2.5 * width * ELEMENTWISE_COST), weights
    operations, weights = RESNET_SIZES.get(backbone.arch, RESNET_SIZES["resnet50"])
    return operations * 1e9 * pixels / 224**2, weights * 1e6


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


def _modelled_seconds(spec: RunSpec, shape: Shape) -> tuple[float, float]:
    """For one step, and for evaluating one image."""
    operations = _size(spec.backbone)[0]
    if spec.method == "arm":
        operations += ARM_CONTEXT_PER_PIXEL * spec.backbone.image_size**2
    passes = (
        ABLATION_PASSES.get(spec.method, MDSDI_PASSES)
        if spec.method in lookup.ABLATIONS
        else PASSES.get(spec.method, 1)
    )
    forward = operations / (SHARE_OF_MATMUL_RATE * _matmul_rate())
    return 3 * forward * passes * shape.sources * spec.backbone.batch_size, forward * _backbones(spec)


def _shape(standing: Standing, config: Config) -> Shape | None:
    spec = standing.run.spec
    if standing.info:
        sizes, classes = dict[str, float](standing.info.sizes), len(standing.info.classes)
    elif spec.dataset in CATALOGUE:
        benchmark, recipe = CATALOGUE[spec.dataset], recipe_for(config, spec.dataset)
        sampled = recipe.digits == "sample" or (recipe.digits == "auto" and not held_files(recipe.root_path))
        share = SAMPLE_SHARE if sampled and not benchmark.only_held_out else 1
        sizes, classes = {domain: size * share for domain, size in benchmark.domains.items()}, benchmark.classes
    else:
        return None
    test_images = sizes.pop(str(spec.test_env), 0)
    return Shape(len(sizes), classes, spec.validation_fraction * sum(sizes.values()), test_images)


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} seconds"


def estimate(missing: list[Standing], config: Config, measure: bool) -> str:
    compute, gpus = config.compute, visible_gpus(config.compute.device)
    timer: Callable[[RunSpec, Shape], tuple[float, float]] = _modelled_seconds
    basis = "from this CPU's matrix-multiply rate; `mdsdi plan --measure` times real steps, on a GPU too"
    workers = usable_cores()
    if measure:
        from mdsdi.training.stopwatch import Stopwatch

        stopwatch = Stopwatch(config)
        timer, basis = lambda spec, shape: stopwatch.seconds(spec, shape.sources, shape.classes), "from timed steps"
        workers = len(gpus) or max(1, usable_cores() // compute.threads)
    seconds, disk, unknown = 0.0, 0.0, set()
    shapes = {(run.cell.dataset, run.cell.test_env): run for run in missing}
    known = {place: _shape(run, config) for place, run in shapes.items()}
    for standing in missing:
        spec, shape = standing.run.spec, known[standing.cell.dataset, standing.cell.test_env]
        disk += 4 * _size(spec.backbone)[1] * _backbones(spec)
        if shape is None:
            unknown.add(spec.dataset)
            continue
        step, image = timer(spec, shape)
        validations = -(-spec.backbone.steps // spec.backbone.validate_every)
        seconds += step * spec.backbone.steps + image * (validations * shape.validation_images + 2 * shape.test_images)
    lines = [
        f"Disk: about {disk / 1e6:,.0f} MB of models.",
        f"Time: about {_duration(seconds / min(workers, len(missing)))} with `mdsdi sweep` on {workers} "
        f"{'GPU' if measure and gpus else 'CPU worker'}(s), {basis}.",
    ]
    if unknown:
        lines.append(f"That leaves out {', '.join(sorted(unknown))}, whose size is known after `dvc repro download`.")
    return "\n".join(lines)
