"""The disk and the time that runs will take, from a few timed steps of their own networks."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from rich import filesize

from mdsdi.data.recipe import recipe_for
from mdsdi.data.sources import uses_sample
from mdsdi.data.stored import DatasetInfo, read_info
from mdsdi.execution.jobs import one_for_each_embedding
from mdsdi.execution.workers import in_own_process
from mdsdi.planning.cost import Shape, model_bytes, multiply_adds
from mdsdi.planning.status import RunStatus
from mdsdi.spec.catalogue import CATALOGUE
from mdsdi.spec.config import Config
from mdsdi.spec.method_names import LINEAR_HEADS
from mdsdi.spec.runs import BackboneSpec, RunSpec
from mdsdi.training.job import Job, in_phases
from mdsdi.util.gpus import visible_gpus
from mdsdi.util.machine import usable_cores
from mdsdi.util.progress import duration, track

SAMPLE_SHARE = 5000 / 70_000
# Reading the dataset and writing the results.
SECONDS_AROUND_A_RUN = 0.2
SECONDS_OF_A_LINEAR_HEAD = 2.0
# Multiply-adds that take a core about a minute. Less is over before timing it would pay.
LONG_WORK = 3e12
LONG_SECONDS = 600
FEW_IMAGES = 200


def _sizes(dataset: str, info: DatasetInfo | None, config: Config) -> tuple[dict[str, float], int] | None:
    """Each domain's images, and the classes."""
    if info:
        return dict[str, float](info.sizes), len(info.classes)
    if dataset not in CATALOGUE:
        return None
    benchmark = CATALOGUE[dataset]
    sampled = uses_sample(recipe_for(config, dataset))
    share = SAMPLE_SHARE if sampled and not benchmark.only_held_out else 1
    return {domain: size * share for domain, size in benchmark.domains.items()}, benchmark.classes


def _workers(config: Config) -> tuple[int, str]:
    compute = config.compute
    gpus = visible_gpus(config.compute.device)
    if compute.device == "mps":
        return 1, "GPU"
    count = len(gpus) or max(1, usable_cores() // compute.threads)
    return min(count, compute.jobs or count), "GPU" if gpus else "CPU worker"


def side_by_side(runs: Iterable[float], seats: int) -> float:
    """A run takes the first seat that is free, and is no quicker for the others standing empty."""
    ends = [0.0] * seats
    for seconds in runs:
        ends[ends.index(min(ends))] += seconds
    return max(ends)


def _seconds(runs: Sequence[tuple[RunSpec, Shape]], config: Config, workers: int, each: bool = True) -> float:
    """Without `each`, one run of each network is timed, and the others are scaled by their count of operations."""
    from mdsdi.training.stopwatch import Stopwatch

    stopwatch = Stopwatch(config)
    rates: dict[object, float] = {}
    times = []
    for spec, shape in track(sorted(runs, key=lambda run: multiply_adds(*run)), "Timing steps", len(runs)):
        if spec.method in LINEAR_HEADS and not config.method_file(spec.method):
            times.append(SECONDS_OF_A_LINEAR_HEAD)
            continue
        backbone = spec.backbone
        work = multiply_adds(spec, shape)
        network = (backbone.arch, backbone.width, backbone.image_size, spec.training.precision)
        # A small network's time is not in its arithmetic, and is quick to take.
        if each or network not in rates or work < LONG_WORK:
            rates[network] = stopwatch.seconds(spec, shape) / work
        times.append(rates[network] * work + SECONDS_AROUND_A_RUN)
    return side_by_side(times, workers)


def _seconds_with_embedding(
    runs: Sequence[tuple[RunSpec, Shape]], embedding: Sequence[tuple[BackboneSpec, int]], config: Config, workers: int
) -> float:
    from mdsdi.training.stopwatch import Stopwatch

    seconds = _seconds(runs, config, workers, each=False)
    return seconds + sum(count * Stopwatch(config).embedding_seconds(backbone) for backbone, count in embedding)


def estimate(missing: list[RunStatus], config: Config, measure: bool) -> str:
    """What `mdsdi plan` says of the runs that are not stored. With `measure`, every method is timed."""
    infos = {status.stage.dataset: status.info for status in missing}
    sizes = {dataset: _sizes(dataset, info, config) for dataset, info in infos.items()}
    wanted = []
    for status in missing:
        wanted += [spec for spec, slot in status.ingredients if not (slot and slot.finished)]
    wanted += [status.run.spec for status in missing]
    specs = {spec.identity: spec for spec in wanted}.values()
    runs = []
    for spec in specs:
        size = sizes[spec.dataset]
        if size and not spec.recipe:
            runs.append((spec, Shape.of(spec, *size)))
    lines = [f"Disk: about {filesize.decimal(int(sum(map(model_bytes, specs))))} of models."]
    if runs:
        workers, kind = _workers(config)
        basis = "of each method" if measure else "of each network; --measure times each method"
        lines.append(
            f"Time: about {duration(_seconds(runs, config, workers, measure))} on {workers} "
            f"{kind}(s), from timed steps {basis}."
        )
    if unknown := sorted(dataset for dataset, size in sizes.items() if size is None):
        lines.append(f"The time leaves out {', '.join(unknown)}, whose size is known after `dvc repro download`.")
    return "\n".join(lines)


def forecast(jobs: Sequence[Job], config: Config, workers: int | None = None) -> str:
    """What to say before these jobs start: their time here, and any quicker way. Empty where they are soon over."""
    jobs = [job for phase in in_phases(jobs) for job in phase if not job.spec.recipe]
    infos = {folder: read_info(Path(folder)) for folder in {job.dataset for job in jobs}}
    runs = [(job.spec, Shape.of(job.spec, infos[job.dataset].sizes, len(infos[job.dataset].classes))) for job in jobs]
    embedding = []
    for job in one_for_each_embedding(jobs):
        from mdsdi.training.features import images_to_embed

        if (count := images_to_embed(job)) > FEW_IMAGES:
            embedding.append((job.spec.backbone, count))
    if not embedding and sum(multiply_adds(*run) for run in runs) < LONG_WORK:
        return ""
    timing = partial(_seconds_with_embedding, runs, embedding, config, workers or _workers(config)[0])
    # A process keeps gigabytes on a GPU that it has once used, and this one lives as long as the runs.
    seconds = in_own_process(config.compute, timing) if visible_gpus(config.compute.device) else timing()
    notice = f"Expected time on this machine: about {duration(seconds)}."
    if seconds > LONG_SECONDS:
        costliest, _ = max(runs, key=lambda run: multiply_adds(*run))
        notice += f" {costliest.backbone.traits.quicker_way} Ctrl-C stops this, and repeating the command resumes it."
    return notice
