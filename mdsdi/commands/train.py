"""One run into a folder of the user's choice."""

import os
import threading
import time
from dataclasses import replace
from pathlib import Path

from mdsdi.data.prepare import ensure_dataset
from mdsdi.data.recipe import recipe_for
from mdsdi.data.stored import read_info
from mdsdi.execution.launch import carry_out
from mdsdi.execution.monitor import Monitor
from mdsdi.planning.planner import Planner
from mdsdi.spec.config import Config
from mdsdi.spec.runs import RESULT_FILE, RUN_FILES, read_result, rekey
from mdsdi.store import Store, link_run
from mdsdi.training.job import Job
from mdsdi.training.outcome import Outcome
from mdsdi.util.errors import UserError
from mdsdi.util.files import remove
from mdsdi.util.progress import Bars
from mdsdi.util.signals import Interrupted

WORK_FOLDER = ".unfinished"
POLL_SECONDS = 0.5


def dataset_cache() -> Store:
    """Where commands that need no project keep datasets."""
    return Store.open(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "mdsdi")


def train_single(
    config: Config, dataset: str, test_env: str | None, method: str, seed: int, out: Path, force: bool
) -> None:
    planner = Planner(config, method)
    spec = planner.spec(dataset, test_env, seed)  # fails before any download
    if out.exists() and not out.is_dir():
        raise UserError(f"--out {out} is a file. Give a folder.")
    folder = ensure_dataset(dataset_cache(), recipe_for(config, dataset))
    info, method_file = read_info(folder), config.method_file(planner.method)
    if test_env in (None, "none") and test_env not in info.domains:
        spec = planner.spec(dataset, None, seed)
    else:
        spec = replace(spec, test_env=info.held_out(str(test_env)))
    job = Job(
        label=f"{method}, {spec.test_env or 'no domain'} held out",
        spec=spec,
        compute=config.compute,
        store=str((out / WORK_FOLDER).absolute()),
        dataset=str(folder),
        fingerprint=info.fingerprint,
        method_file=str(method_file.absolute()) if method_file else None,
    )
    if force or not _already_there(job, out):
        _train_with_progress(job)
        if os.environ.get("RANK", "0") != "0":
            return
        link_run(job.slot.folder, out)
        remove(out / WORK_FOLDER)
    result = read_result(out)
    if result.status == "diverged":
        raise UserError(f"{job.label}: {result.summary}")
    print(f"{job.label}: {result.summary}. The model is in {out}.")


def _already_there(job: Job, out: Path) -> bool:
    if (out / RESULT_FILE).exists():
        earlier = read_result(out)
        if earlier.key == job.spec.first_key(job.fingerprint) != job.slot.key:
            rekey(out, job.spec, job.slot.key)
            return True
        if earlier.key == job.slot.key or earlier.status == "diverged":
            return earlier.key == job.slot.key
    elif job.slot.finished or not any((out / name).exists() for name in RUN_FILES):
        return False
    raise UserError(f"{out} holds the files of another run. Choose another --out, or add --force to replace them.")


def _train_with_progress(job: Job) -> None:
    # Started by the user's own `accelerate launch`, this is one of the run's processes already.
    if "WORLD_SIZE" in os.environ:
        job = replace(job, compute=replace(job.compute, processes=1))
    over = threading.Event()

    def show() -> None:
        with Bars() as bars:
            monitor = Monitor([job], bars)
            while not over.wait(POLL_SECONDS):
                monitor.show([job] if os.environ.get("RANK", "0") == "0" else [])

    display = threading.Thread(target=show)
    display.start()
    try:
        while (outcome := carry_out(job)) == Outcome.BUSY:
            time.sleep(POLL_SECONDS)
    finally:
        over.set()
        display.join()
    if outcome == Outcome.INTERRUPTED:
        raise Interrupted
    if outcome == Outcome.FAILED:
        raise UserError(job.slot.failure() or "The run failed; see the message above.")
