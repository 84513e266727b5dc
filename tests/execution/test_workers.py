"""A worker takes many runs, and none of them can tell."""

import os
import signal
import threading
from dataclasses import replace

import pytest

from mdsdi.errors import UserError
from mdsdi.execution import local
from mdsdi.execution.workers import Worker
from mdsdi.spec.config import Compute
from mdsdi.spec.runs import RUN_FILES
from mdsdi.training.job import Outcome
from mdsdi.util.signals import Interrupted
from tests.execution.test_executors import method_that, wait_until
from tests.harness import make_job

ENDLESS = {"steps": 10**6, "validate_every": 10**6}


@pytest.fixture
def processes(monkeypatch):
    """The process that was given each job, in order."""
    given, take = [], Worker.take

    def noted(worker, job):
        given.append(worker.process)
        take(worker, job)

    monkeypatch.setattr(Worker, "take", noted)
    return given


def files(job):
    return {file.name: file.read_bytes() for file in job.slot.folder.iterdir() if file.name in RUN_FILES}


def test_a_run_has_the_same_bits_whatever_its_worker_ran_before(photos, tmp_path, processes):
    jobs = [
        make_job(tmp_path, photos, "erm", training={"precision": "float64"}),
        make_job(tmp_path, photos, "mdsdi"),
        make_job(tmp_path, photos, "erm", convnet={"lr": 1e30}),  # it diverges
        make_job(tmp_path, photos, "mixup", training={"precision": "bf16"}),
        make_job(tmp_path, photos, "mixstyle"),
    ]
    local.train_locally(jobs, Compute(jobs=1))
    assert len(processes) == 5 and len(set(processes)) == 1
    for job in jobs[1:]:
        alone = replace(job, store=str(tmp_path / "alone"))
        local.train_locally([alone], Compute())
        assert files(alone) == files(job) != {}
    assert not any(process.is_alive() for process in processes)


@pytest.mark.slow
def test_a_failure_a_users_method_and_another_device_setting_end_a_worker(photos, tmp_path, processes):
    sound = [make_job(tmp_path, photos, seed=seed) for seed in range(6)]
    failing = replace(sound[5], split_file=str(tmp_path / "missing"))
    own = make_job(tmp_path, photos, "mine", **method_that(tmp_path, "torch.set_default_dtype(torch.float64)"))
    deterministic = replace(sound[4], compute=Compute(deterministic=True))
    with pytest.raises(UserError, match="1 of 7 run"):
        local.train_locally([sound[0], failing, sound[1], own, sound[2], sound[3], deterministic], Compute(jobs=1))
    assert [processes.index(process) for process in processes] == [0, 0, 2, 3, 4, 4, 6]


def test_a_worker_killed_in_its_second_run_loses_only_that_one(photos, tmp_path, processes):
    first, last = make_job(tmp_path, photos), make_job(tmp_path, photos, seed=1)
    killed = make_job(tmp_path, photos, convnet=ENDLESS)

    def kill():
        wait_until(killed.slot.progress)
        processes[0].kill()

    threading.Thread(target=kill).start()
    with pytest.raises(UserError, match="(?s)1 of 3 run.*The system killed it"):
        local.train_locally([first, killed, last], Compute(jobs=1))
    assert [job.slot.state for job in (first, killed, last)] == ["stored", "failed", "stored"]


def test_a_stop_leaves_a_checkpoint_and_starts_nothing_more(photos, tmp_path, processes):
    first, last = make_job(tmp_path, photos), make_job(tmp_path, photos, seed=1)
    stopped = make_job(tmp_path, photos, convnet=ENDLESS)

    def stop():
        wait_until(stopped.slot.progress)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop).start()
    with pytest.raises(Interrupted):
        local.train_locally([first, stopped, last], Compute(jobs=1))
    assert [job.slot.state for job in (first, stopped, last)] == ["stored", "unfinished", "to train"]
    assert len(list(stopped.slot.checkpoints.iterdir())) == 1
    assert processes[0].exitcode == Outcome.INTERRUPTED
