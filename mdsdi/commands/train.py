"""One run into a folder of the user's choice."""

import os
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mdsdi.commands.configuration import Changes, dataset_cache, settings_with_source, with_method
from mdsdi.commands.estimate import forecast
from mdsdi.commands.run_folder import deliver, run_files_in
from mdsdi.data.prepare import ensure_dataset
from mdsdi.data.recipe import recipe_for
from mdsdi.data.stored import DatasetInfo, read_info
from mdsdi.execution.jobs import embed_beforehand
from mdsdi.execution.launch import carry_out
from mdsdi.execution.monitor import Monitor
from mdsdi.planning.params import parse_config
from mdsdi.planning.planner import Planner
from mdsdi.spec.config import Config, merged, parse_without_methods
from mdsdi.spec.paths import LIVE
from mdsdi.spec.run_files import damage_in
from mdsdi.spec.runs import ENCODER_FILE, RESULT_FILE, RunResult, read_result, rekey
from mdsdi.store import KEY, Store
from mdsdi.training.job import Job, in_phases
from mdsdi.training.outcome import Outcome
from mdsdi.util.errors import UserError, listed, warn
from mdsdi.util.files import remove_if_empty
from mdsdi.util.machine import usable_cores
from mdsdi.util.progress import Bars
from mdsdi.util.signals import Interrupted

WORK_FOLDER = ".unfinished"
POLL_SECONDS = 0.5


def train(
    data: str,
    out: Path,
    held_out: Sequence[str] = (),
    method: str = "mdsdi",
    seed: int = 0,
    changes: Changes = None,
    params: Path | None = None,
    frozen: bool = False,
    force: bool = False,
) -> RunResult | None:
    """`mdsdi train`. Under `accelerate launch`, only the first process gets the result."""
    values, dataset = settings_with_source(data, params, changes)
    values, method = with_method(values, method)
    if frozen:
        values = merged(values, {"grid": {"photo_backbone": "frozen"}})
    # Alone, a run may have every core. Adapters are too small to share out.
    checked = parse_without_methods(values)
    threads = 1 if checked.grid.photo_backbone == "frozen" else max(1, usable_cores() // checked.compute.processes)
    config = parse_config(merged({"compute": {"threads": threads}}, values))
    return train_single(config, dataset, held_out, method, seed, out, force)


def train_single(
    config: Config, dataset: str, test_env: str | Sequence[str] | None, method: str, seed: int, out: Path, force: bool
) -> RunResult | None:
    """Train, resume or find the run, and leave its files in `out`. Without a `test_env` all domains train."""
    if seed < 0:
        raise UserError(f"The seed is {seed}. Give 0 or more.")
    planner = Planner(config, method)
    planner.spec(dataset, None, seed)  # fails before any download
    run_files_in(out)
    cache = dataset_cache()
    folder = ensure_dataset(cache, recipe_for(config, dataset))
    info = read_info(folder)
    held_out = _held_out(info, [test_env] if isinstance(test_env, str) else test_env or [])
    spec = replace(planner.spec(dataset, next(iter(held_out), None), seed), also_held_out=tuple(held_out[1:]))
    label = f"{method}, {listed(held_out) or 'no domain'} held out"
    job = Job.on(folder, label, spec, config.compute, Store(out / WORK_FOLDER), planner.file)
    # Under the run's key, for DVCLive clears the folder that it is given.
    job = replace(job, live_folder=str((out / LIVE / job.slot.key).absolute()), feature_store=str(cache.root))
    if force or not _already_there(job, out):
        if "WORLD_SIZE" not in os.environ:
            if notice := forecast([job], config, workers=1):
                print(notice, file=sys.stderr)
            embed_beforehand([job])
        for phase in in_phases([job]):
            for part in phase:
                _train_with_progress(part)
        if os.environ.get("RANK", "0") != "0":
            return None
        _hand_over(job, out)
    else:
        _clear_work(out, [job, *job.ingredients])
    result = read_result(out)
    if result.status == "diverged":
        raise UserError(f"{job.label}: {result.summary}")
    print(f"{job.label}: {result.summary}. The model is in {out}.")
    return result


def _held_out(info: DatasetInfo, given: Sequence[str]) -> list[str]:
    """Their ids, in the dataset's order. Commas part them, unless the whole is a domain's name."""
    names = []
    for text in given:
        if text in info.domains.values():
            names.append(text)
        else:
            names += text.split(",")
    chosen = {info.held_out(name) for name in names if name != "none" or name in info.domains}
    if chosen == set(info.domains):
        raise UserError("--test-env names every domain, which leaves nothing to train on. Leave one out of it.")
    return [domain for domain in info.domains if domain in chosen]


def _already_there(job: Job, out: Path) -> bool:
    present = run_files_in(out)
    if RESULT_FILE in present:
        earlier = read_result(out)
        if earlier.key == job.slot.key and (damage := damage_in(out)):
            warn(f"The run in {out} is trained again, for its {damage}.")
            return False
        if earlier.key == job.spec.first_key(job.fingerprint) != job.slot.key:
            rekey(out, job.spec, job.slot.key)
            return True
        if earlier.key == job.slot.key or earlier.status == "diverged":
            return earlier.key == job.slot.key
    elif job.slot.finished or not present:
        return False
    raise UserError(f"{out} holds the files of another run. Choose another --out, or add --force to replace them.")


def _hand_over(job: Job, out: Path) -> None:
    if job.spec.backbone.kind == "frozen":
        from mdsdi.training.features import write_encoder

        write_encoder(job.slot.folder / ENCODER_FILE, job.spec.backbone)
    deliver(job.slot.folder, out)
    _clear_work(out)


def _clear_work(out: Path, only: Sequence[Job] = ()) -> None:
    """Remove the checkpoints and runs in the work folder: all, or those of `only` these jobs."""
    work = Store(out / WORK_FOLDER)
    for slot in work.slots():
        if not only or slot.key in [job.slot.key for job in only]:
            slot.discard()
    if work.slots():
        return
    for note in [*work.root.glob(f"locks/{KEY}"), *work.root.glob(f"moved/{KEY}.json")]:
        note.unlink()
    remove_if_empty(*(work.root / name for name in ("runs", "locks", "moved", "")))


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
