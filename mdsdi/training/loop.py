"""The training loop: steps, validation, selection and checkpoints."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mdsdi.data.loading import balanced_rows, step_rows
from mdsdi.evaluation.scoring import Scorer, seed_torch
from mdsdi.evaluation.selection import by_oracle, by_validation
from mdsdi.methods.base import Batch
from mdsdi.models.backbone import Backbone
from mdsdi.spec.runs import RunSpec, Validation
from mdsdi.training import checkpoint
from mdsdi.training.averaging import add_to_mean, snapshot, with_weights
from mdsdi.training.checkpoint import TrainingState

# Reading a logged value waits for the device, so they are read in bulk.
STEPS_BETWEEN_READS = 20


class DivergedError(Exception):
    def __init__(self, step: int) -> None:
        self.step = step


@dataclass
class Loop:
    """`held_out` is given only to an `oracle` run. `checkpoints` is written only where `writes` is true.

    With several processes, `anyone` tells all of them whether a flag is set on any.
    """

    spec: RunSpec
    scorer: Scorer
    train_rows: list[np.ndarray]
    validation_rows: list[np.ndarray]
    held_out: list[np.ndarray]
    checkpoints: Path
    checkpoint_seconds: float
    writes: bool
    on_step: Callable[[int], None]
    state: TrainingState = field(default_factory=TrainingState)
    on_validation: Callable[[TrainingState], None] = lambda state: None
    anyone: Callable[[bool], bool] | None = None

    def __post_init__(self) -> None:
        self.method = self.scorer.method
        self._unread: list[tuple[int, str, Tensor]] = []
        self._saved_at = time.monotonic()

    def run(self) -> None:
        """Train from the last checkpoint to the last step. `on_step` may raise Interrupted."""
        spec, images = self.spec, self.scorer.images
        self.state = checkpoint.restore(self.checkpoints, self.method)
        backbones = [module for module in self.method.modules() if isinstance(module, Backbone)]
        backbone_weights = [w for backbone in backbones for w in backbone.parameters() if w.requires_grad]
        steps = range(self.state.step, spec.backbone.steps)
        rows_at = self._sampler()
        # Made now, while every weight trains: they may pick their weights by that.
        assert self.method.optimizers is not None
        self.method.train()
        self._validate_if_due()
        for step, inputs in zip(steps, images.training(rows_at, steps, spec.seed), strict=True):
            if step in (steps.start, spec.training.head_steps):
                for weight in backbone_weights:
                    weight.requires_grad_(step >= spec.training.head_steps)
            self._step(Batch(inputs, images.labels(rows_at(step)), len(self.train_rows)), step)
            self.on_step(self.state.step)
            self._validate_if_due()
            if self._save_is_due():
                self.save()

    def save(self) -> None:
        self._read_logs()
        if self.writes:
            checkpoint.save(self.checkpoints, self.method, self.state)
        self._saved_at = time.monotonic()

    def _save_is_due(self) -> bool:
        due = time.monotonic() - self._saved_at >= self.checkpoint_seconds
        if not self.checkpoint_seconds or self.anyone is None:
            return due
        # Saving reads the logs, which may end the run, so the processes' clocks must not decide apart.
        return self.state.step % STEPS_BETWEEN_READS == 0 and self.anyone(due)

    def _sampler(self) -> Callable[[int], np.ndarray]:
        size, seed, labels = self.spec.backbone.batch_size, self.spec.seed, self.scorer.images.dataset.labels
        if not self.spec.training.balance_classes:
            return partial(step_rows, self.train_rows, size, seed)
        by_class = [[rows[labels[rows] == label] for label in np.unique(labels[rows])] for rows in self.train_rows]
        return partial(balanced_rows, by_class, size, seed)

    def _step(self, batch: Batch, step: int) -> None:
        seed_torch(batch.images.device, "step", self.spec.seed, step)
        logs = self.method.update(batch, step) or {}
        state, start = self.state, self.spec.training.average_from
        state.step = step + 1
        self._unread += [(state.step, name, torch.as_tensor(value).detach()) for name, value in logs.items()]
        if start is not None and step >= start:
            state.kept["average"] = add_to_mean(state.kept.get("average"), self.method, step - start + 1)
        if state.step % STEPS_BETWEEN_READS == 0:
            self._read_logs()

    def _read_logs(self) -> None:
        unread, self._unread = self._unread, []
        for step, name, tensor in unread:
            if not math.isfinite(value := float(tensor)):
                raise DivergedError(step)
            self.state.log.setdefault(name, []).append((step, value))

    def _validate_if_due(self) -> None:
        state, budget = self.state, self.spec.backbone
        due = state.step > 0 and (state.step % budget.validate_every == 0 or state.step == budget.steps)
        # A run stopped during validation comes back here with that step still to validate.
        if not due or (state.history and state.history[-1].step == state.step):
            return
        self._read_logs()
        with with_weights(self.method, state.kept.get("average")):
            accuracy, loss = self.scorer.accuracy_and_loss(self.validation_rows)
            if not math.isfinite(loss):
                raise DivergedError(state.step)
            oracle = self.scorer.accuracy_and_loss(self.held_out)[0] if self.held_out else None
            metric = self.spec.training.select_by
            score = None if metric == "accuracy" else self.scorer.metric(metric, self.validation_rows)
            state.history.append(Validation(state.step, accuracy, loss, oracle, score))
            if by_validation(state.history).step == state.step:
                state.kept["selected"] = snapshot(self.method)
            if oracle is not None and by_oracle(state.history).step == state.step:
                state.kept["oracle"] = snapshot(self.method)
        self.method.after_validation(state.step, accuracy, loss)
        self.on_validation(state)
