"""Timing a few real steps, on made-up images, to estimate a run."""

import sys
import time
from collections.abc import Callable
from dataclasses import replace

import torch

from mdsdi.data.mnist import SIDE
from mdsdi.data.transforms import Preprocessing
from mdsdi.evaluation.saved_model import ModelCard, build_method, dtype_of
from mdsdi.evaluation.scoring import evaluating
from mdsdi.methods.base import Batch
from mdsdi.models.backbone import Execution
from mdsdi.planning.cost import Shape
from mdsdi.spec.config import Config
from mdsdi.spec.runs import RunSpec
from mdsdi.training import hardware

# A CPU's time grows with the rows, so a few stand for all. A GPU gets the real batch.
CPU_PIXELS_PER_SOURCE = 16 * SIDE * SIDE
STEPS = 2  # DANN's two kinds of step alternate


class Stopwatch:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.device = hardware.start(replace(config.compute, processes=1)).device
        self._per_row: dict[tuple[object, ...], tuple[float, float]] = {}

    def seconds(self, spec: RunSpec, shape: Shape) -> float:
        """For a whole run. Each method and network is timed once."""
        backbone = spec.backbone
        key = (spec.method, backbone.arch, backbone.width, backbone.image_size, spec.training.precision)
        if key not in self._per_row:
            print(f"Timing {spec.method} on {backbone.arch}", file=sys.stderr)
            self._per_row[key] = self._measure(spec, shape.sources, shape.classes)
        return shape.total(spec, *self._per_row[key])

    def _measure(self, spec: RunSpec, sources: int, classes: int) -> tuple[float, float]:
        """Seconds to train on one image, and to evaluate one."""
        side, each, compute = spec.backbone.image_size, spec.backbone.batch_size, self.config.compute
        if self.device.type == "cpu":
            each = min(each, max(2, CPU_PIXELS_PER_SOURCE // side**2))
        card = ModelCard(spec, [""] * classes, [""] * sources, Preprocessing(side, (0,) * 3, (1,) * 3))
        execution = Execution(spec.training.precision == "bf16", compute.save_memory, compute.compile)
        hardware.set_precision(spec.training.precision)
        method = build_method(card, self.config.method_file(spec.method), execution, pretrained=False).to(self.device)
        images = torch.rand(sources * each, 3, side, side, device=self.device, dtype=dtype_of(spec))
        batch = Batch(images, torch.randint(classes, (len(images),), device=self.device), sources)
        step = self._timed(lambda: [method.update(batch, step) for step in range(STEPS)]) / STEPS
        with evaluating(method):
            return step / len(images), self._timed(lambda: method(images)) / len(images)

    def _timed(self, work: Callable[[], object]) -> float:
        for _ in ("warm-up", "timed"):
            start = time.perf_counter()
            work()
            if self.device.type == "cuda":
                torch.cuda.synchronize()
        return time.perf_counter() - start
