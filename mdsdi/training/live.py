"""A run's curves while it trains, for DVC's editor extension and `dvc plots`, or for TensorBoard."""

import logging
import re
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from mdsdi.errors import require_library

if TYPE_CHECKING:
    from mdsdi.training.checkpoint import TrainingState

# Nobody watches a shorter run, and a writer takes a second to import.
AUTO_AFTER_SECONDS = 20
Writer = Callable[[int, dict[str, float]], None]


def _dvclive(folder: Path) -> Writer:
    from dvclive import Live

    class Curves(Live):
        """Files alone. DVCLive would otherwise run `dvc init` in any git repository around it, and post to Studio."""

        def _init_dvc(self) -> None:
            pass

        _init_studio = _init_dvc

    logging.getLogger("dvclive").setLevel(logging.ERROR)
    live = Curves(str(folder), save_dvc_exp=False, dvcyaml=None)

    def write(step: int, values: dict[str, float]) -> None:
        live.step = step
        for name, value in values.items():
            live.log_metric(re.sub(r"[^\w-]", "_", name), value)  # the name becomes a file's
        live.make_summary()

    return write


def _tensorboard(folder: Path) -> Writer:
    require_library("tensorboard", "compute.live: tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    board = SummaryWriter(str(folder), purge_step=0)

    def write(step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            board.add_scalar(name, value, step)
        board.flush()

    return write


class LiveCurves:
    """Called at each validation. It starts from the run's first one, so a resumed run has whole curves."""

    def __init__(self, kind: str, folder: Path) -> None:
        self.folder = folder
        self.open = _tensorboard if kind == "tensorboard" else _dvclive
        self.from_time = time.monotonic() + (AUTO_AFTER_SECONDS if kind == "auto" else 0)
        self.writer: Writer | None = None
        self.written_to = 0

    def __call__(self, state: "TrainingState") -> None:
        if time.monotonic() < self.from_time:
            return
        self.writer = self.writer or self.open(self.folder)
        for entry in (entry for entry in state.history if entry.step > self.written_to):
            values = {"validation_accuracy": entry.accuracy, "validation_loss": entry.loss}
            for name, points in state.log.items():
                if since := [value for step, value in points if self.written_to < step <= entry.step]:
                    values[name] = fmean(since)
            self.writer(entry.step, values)
            self.written_to = entry.step
