"""Tiny real runs on made-up images, which show whether a device computes what the CPU does."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from mdsdi.data.prepare import ensure_dataset
from mdsdi.data.recipe import recipe_for
from mdsdi.errors import UserError
from mdsdi.execution.local import seats, start_child, train_locally
from mdsdi.planning.params import parse_config
from mdsdi.planning.planner import Planner
from mdsdi.spec.config import Compute
from mdsdi.spec.runs import MODEL_FILE, RunResult, read_result
from mdsdi.store import Store
from mdsdi.training.job import Job, in_phases
from mdsdi.util.seeds import stream

BUDGET = {"lr": 0.003, "batch_size": 4, "steps": 4, "width": 8, "image_size": 8, "validate_every": 4}
# Keys that hold a method's first phase, which must end within so few steps.
PHASES = ("warmup", "ib_warmup", "linear_steps", "average_from")
# Adam's first steps follow the gradient's sign, so rounding moves a loss by far more than float32's 1e-7.
TOLERANCE = 0.01
RESUMED_STEPS = 150


class Checkup:
    def __init__(self, folder: Path, compute: Compute) -> None:
        self.folder = folder
        self.compute = compute
        for domain, label, index in np.ndindex(4, 2, 10):
            pixels = stream("checkup", domain, label, index).randint(0, 160, (12, 12, 3))
            pixels[..., label] += 30 + 20 * domain
            (place := folder / f"images/site{domain}/class{label}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(place / f"{index}.png")
        defaults = parse_config({}).method_values
        values = {name: {key: 2 for key in PHASES if key in keys} for name, keys in defaults.items()}
        values["iga"]["lambda"] = values["fishr"]["lambda"] = 1  # at 1,000 they magnify rounding
        values["diwa"] = values["eoa"] = {"members": 2}
        own = {"own": {"source": str(folder / "images"), "backbone": "convnet", "protect_labels": False}}
        self.config = parse_config({**values, "convnet": BUDGET, "own_datasets": own})
        self.dataset = ensure_dataset(Store(folder), recipe_for(self.config, "own"))

    def job(self, name: str, compute: Compute, precision: str = "float32") -> Job:
        spec = Planner(self.config, name).spec("own", "site0", 0)
        spec = replace(spec, training=replace(spec.training, precision=precision))  # type: ignore[arg-type]
        return Job.on(self.dataset, name, spec, compute, Store(self.folder))

    def differences(self, names: Sequence[str]) -> dict[str, float | str]:
        """For each method, how far its float32 losses on the device lie from the CPU's in float64, or its failure."""
        exact = [self.job(name, replace(self.compute, device="cpu"), "float64") for name in names]
        found = [self.job(name, self.compute) for name in names]
        by_compute: dict[Compute, list[Job]] = {}
        for job in (*exact, *found):
            by_compute.setdefault(job.compute, []).append(job)
        for compute, jobs in by_compute.items():
            for phase in in_phases(jobs):
                with contextlib.suppress(UserError):  # a failure stays in its slot, to be reported with the others
                    train_locally(phase, compute, quiet=True)
        return {name: _difference(*pair) for name, pair in zip(names, zip(exact, found, strict=True), strict=True)}

    def resumes_exactly(self, name: str) -> bool:
        """Stop a deterministic run at its first checkpoint, resume it, and compare it with one left alone."""
        job = self.job(name, compute := replace(self.compute, deterministic=True))
        backbone = replace(job.spec.backbone, steps=RESUMED_STEPS, validate_every=RESUMED_STEPS)
        job = replace(job, spec=replace(job.spec, backbone=backbone))
        child = start_child(replace(job, compute=replace(compute, checkpoint_seconds=0)), seats(compute, [job])[0])
        while child.is_alive() and not any(job.slot.checkpoints.glob("step-*")):
            time.sleep(0.01)
        child.terminate()
        child.join()
        if job.slot.state != "unfinished":
            raise UserError(job.slot.failure() or "The run ended before it could be stopped. Repeat the command.")
        jobs = [job, replace(job, label=f"{name}, left alone", store=str(self.folder / "alone"))]
        train_locally(jobs, compute, quiet=True)
        return len({(each.slot.folder / MODEL_FILE).read_bytes() for each in jobs}) == 1


def _losses(result: RunResult) -> list[float]:
    logged = [value for name in ("loss", "L_meta") for _, value in result.curves.get(name, [])]
    return [*logged, *(entry.loss for entry in result.history)]


def _difference(exact: Job, found: Job) -> float | str:
    for job in (exact, found):
        if not job.slot.finished:
            return next((why for part in (job, *job.ingredients) if (why := part.slot.failure())), "it did not run")
        if read_result(job.slot.folder).status == "diverged":
            return "its loss was not finite"
    expected, got = (np.array(_losses(read_result(job.slot.folder))) for job in (exact, found))
    return float((np.abs(got - expected) / np.maximum(np.abs(expected), 1)).max())
