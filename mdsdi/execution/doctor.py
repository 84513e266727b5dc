"""Proving an installation, with no project and no download."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from mdsdi.errors import UserError, listed
from mdsdi.execution.checkup import TOLERANCE, Checkup
from mdsdi.execution.workers import in_own_process
from mdsdi.planning.params import parse_config
from mdsdi.planning.planner import Planner
from mdsdi.spec.method_names import BUILT_IN, WRAPPERS
from mdsdi.training import hardware
from mdsdi.training.stopwatch import Stopwatch
from mdsdi.util.machine import keep_freed_memory, peak_memory, usable_cores

SOURCES = 3
WORTH_IT = 1.15  # anything but plain float32 is advised only where it is this much quicker
COMPILED = "compiled"


class Load(NamedTuple):
    title: str
    method: str
    dataset: str


SMALL_LOAD = Load("ERM, the paper's ConvNet, 3 × 64 images", "erm", "rotated_mnist")
LARGE_LOAD = Load("mDSDI, ResNet-50, 3 × 32 images", "mdsdi", "pacs")


class Speed(NamedTuple):
    steps_a_second: float
    peak_gb: float

    def __str__(self) -> str:
        return f"{self.steps_a_second:7.2f} steps a second, peak {self.peak_gb:.1f} GB"


def doctor(device_name: str, methods: Sequence[str] | None, say: Callable[[str], None] = print) -> None:
    """`mdsdi doctor`. A failed check is raised once all have run."""
    compute = parse_config({"compute": {"device": device_name}}).compute
    if device_name == "auto" and torch.backends.mps.is_available():
        compute = replace(compute, device="mps")
    device = hardware.device_for(compute)
    names = list(methods or [*BUILT_IN, *WRAPPERS])
    say(f"torch {torch.__version__}. Devices: {listed(_devices(), None)}. Checking {device.type}.")
    with tempfile.TemporaryDirectory() as folder:
        checkup = Checkup(Path(folder), compute)
        found = checkup.differences(names)
        faults = []
        for name, gap in found.items():
            if isinstance(gap, str):
                faults.append(f"{name}: {gap}")
            elif gap > TOLERANCE:
                faults.append(f"{name}: a loss differs by {gap:.1%}")
        agreeing = len(names) - len(faults)
        largest = max((gap for gap in found.values() if isinstance(gap, float)), default=0)
        say(f"{agreeing} of {len(names)} methods agree with the CPU in float64 (largest gap {largest:.1e}).")
        try:
            if checkup.resumes_exactly("mdsdi"):
                say("A stopped run resumed to the same bits, with compute.deterministic: true.")
            else:
                faults.append("resuming: a stopped run ended with other weights")
        except UserError as error:
            faults.append(f"resuming: {error}")
    if faults:
        fix = "Try another build of torch, or compute.device: cpu"
        raise UserError("\n  ".join([f"{len(faults)} check(s) failed on {device.type}. {fix}.", *faults]))
    say(f"\nSettings to use:\n{_advice(device, say)}")


def _devices() -> list[str]:
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    bf16 = "with" if hardware.has_bf16(torch.device("cpu")) else "no"
    names = [f"{hardware.processor_name()} ({usable_cores()} cores, {bf16} bf16)"]
    names += [f"{gpu.name} ({gpu.total_memory / 1e9:.0f} GB)" for gpu in gpus]
    if torch.mps.is_available():
        names.append("mps")
    return names


def _speed(
    device: str, method: str, dataset: str, precision: str, save_memory: bool, compiled: bool = False
) -> Speed | None:
    """None if it does not fit. It runs in a process of its own, whose peak this is on a CPU."""
    compute = {"device": device, "save_memory": save_memory, "compile": compiled}
    config = parse_config({"resnet": {"weights": "none"}, "training": {"precision": precision}, "compute": compute})
    torch.set_num_threads(1)
    keep_freed_memory()
    try:
        seconds = Stopwatch(config).step_seconds(Planner(config, method).spec(dataset, None, 0), SOURCES)
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
        return None
    if device == "cpu":
        peak = peak_memory()
    else:
        peak = torch.cuda.max_memory_allocated() if device == "cuda" else torch.mps.driver_allocated_memory()
    return Speed(1 / seconds, peak / 1e9)


def _speed_alone(device: str, load: Load, precision: str, save_memory: bool, compiled: bool = False) -> Speed | None:
    """`_speed` in a new process."""
    work = partial(_speed, device, load.method, load.dataset, precision, save_memory, compiled)
    return in_own_process(parse_config({"compute": {"device": device}}).compute, work)


def _advice(device: torch.device, say: Callable[[str], None]) -> str:
    """Time each way to run, and return the settings of the best."""
    on_cpu = device.type == "cpu"
    precisions = ["float32"]
    if device.type == "cuda":
        precisions.append("tf32")
    if hardware.has_bf16(device):
        precisions.append("bf16")
    save_memory = False
    speeds: dict[str, Speed] = {}
    loads = [SMALL_LOAD] if on_cpu else [SMALL_LOAD, LARGE_LOAD]
    for load in loads:
        say(f"\n{load.title}, on one core:" if on_cpu else f"\n{load.title}:")
        for precision in precisions:
            speed = _speed_alone(device.type, load, precision, save_memory)
            if not speed and not save_memory:
                say("  It needs compute.save_memory, which the rest are timed with.")
                save_memory = True
                speed = _speed_alone(device.type, load, precision, save_memory)
            if speed:
                speeds[precision] = speed
                say(f"  {precision:8} {speed}")
            else:
                say(f"  {precision:8} does not fit; lower resnet.batch_size")
    if on_cpu:
        try:
            if speed := _speed_alone("cpu", SMALL_LOAD, "float32", save_memory=False, compiled=True):
                speeds[COMPILED] = speed
                say(f"  {COMPILED} {speed}")
        except UserError as error:
            say(f"  {COMPILED} is not available: {error}")
    return "\n".join(f"  {line}" for line in _settings(device.type, speeds, save_memory))


def _settings(device: str, speeds: dict[str, Speed], save_memory: bool) -> list[str]:
    def merit(name: str) -> float:
        return speeds[name].steps_a_second * (WORTH_IT if name == "float32" else 1)

    best = max(speeds, key=merit, default="float32")
    if best == COMPILED:
        lines = ["training.precision: float32", "compute.compile: true  # for the paper's ConvNet"]
    else:
        lines = [f"training.precision: {best}"]
    lines.append(f"compute.device: {device}")
    if save_memory:
        lines.append("compute.save_memory: true")
    if device == "cpu":
        lines.append("grid.photo_backbone: frozen  # ResNet-50 takes days a run on a CPU")
    return lines
