"""Submitting and following jobs on a cluster that hides, limits and fails."""

import pytest

from mdsdi.errors import UserError
from mdsdi.execution import slurm
from mdsdi.spec.config import Compute, Slurm
from tests.execution.cluster import Cluster
from tests.harness import make_job


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    made = Cluster(tmp_path / "cluster", tmp_path / "store")
    monkeypatch.setenv("PATH", made.path)
    monkeypatch.setattr(slurm, "time", made)
    return made


@pytest.fixture
def jobs(cluster, photos):
    return [make_job(cluster.store, photos, seed=seed, convnet={"steps": 1}) for seed in range(3)]


def sweep(jobs, **settings):
    slurm.train_on_slurm(jobs, Compute(), Slurm(**settings))
    assert all(job.slot.finished for job in jobs)


def stopped_sweep(cluster, jobs):
    def press_ctrl_c():
        raise KeyboardInterrupt

    cluster.meanwhile = press_ctrl_c
    with pytest.raises(KeyboardInterrupt):
        sweep(jobs)
    cluster.meanwhile = cluster.run_one


def test_a_restarted_sweep_adopts_its_live_jobs_and_submits_only_the_rest(cluster, jobs, capsys):
    stopped_sweep(cluster, jobs[:2])
    sweep(jobs)
    assert (cluster.tasks_run, cluster.queue) == (3, [])
    assert "Following 2 run(s)" in capsys.readouterr().err
    assert not list(cluster.store.rglob("*.pkl"))


@pytest.mark.parametrize("queue_answers", [True, False])
def test_jobs_that_ended_meanwhile_are_submitted_again(queue_answers, cluster, jobs):
    stopped_sweep(cluster, jobs[:2])
    cluster.cancel_all()
    if not queue_answers:
        cluster.set("down")
        cluster.meanwhile = lambda: ((cluster.folder / "down").unlink(missing_ok=True), cluster.run_one())
    sweep(jobs[:2])
    assert (len(cluster.scripts), cluster.tasks_run) == (2, 2)


def test_jobs_in_a_hidden_partition_are_followed_to_their_end(cluster, jobs):
    cluster.set("hidden")
    sweep(jobs)
    assert cluster.tasks_run == 3


def test_without_squeue_a_sweep_ends_when_its_runs_are_stored(cluster, jobs):
    cluster.set("down")
    sweep(jobs)
    assert cluster.tasks_run == 3


def test_without_squeue_or_progress_a_sweep_reports_it_and_leaves_its_jobs(cluster, jobs):
    cluster.set("down")
    cluster.meanwhile = lambda: None
    with pytest.raises(UserError, match="Unable to contact slurm controller.*repeat the command"):
        sweep(jobs)
    assert len(list(cluster.store.rglob("*_submitted.pkl"))) == len(cluster.queue) == 3


def test_a_cancelled_job_is_a_failure(cluster, jobs):
    cluster.meanwhile = cluster.cancel_all
    with pytest.raises(UserError, match="Slurm ended job 100_0 before the run was stored"):
        sweep(jobs)


def test_an_option_that_is_false_is_left_out(cluster, jobs):
    sweep(jobs[:1], options={"exclusive": False, "contiguous": True, "nice": 0})
    flags = [line.removeprefix("#SBATCH --") for line in cluster.scripts[0].splitlines()]
    assert {"contiguous", "nice=0"} <= set(flags) and not any(flag.startswith("exclusive") for flag in flags)


@pytest.mark.parametrize(("limit", "array_size"), [(2, 2), (1, None)])
def test_runs_beyond_a_limit_on_submitted_jobs_go_in_as_room_appears(limit, array_size, cluster, jobs, capsys):
    cluster.set("limit", limit)
    sweep(jobs, max_array_size=array_size)
    assert cluster.tasks_run == 3
    assert capsys.readouterr().err.count("as room appears") == 1
    assert not list(cluster.store.rglob("*.pkl"))


def test_a_limit_that_leaves_no_room_at_all_is_an_error(cluster, jobs):
    cluster.set("limit", 0)
    with pytest.raises(UserError, match="QOSMaxSubmitJobPerUserLimit"):
        sweep(jobs)


def test_another_refusal_is_reported_after_the_accepted_jobs_have_ended(cluster, jobs):
    cluster.set("limit", 2)
    cluster.set("refusal", "sbatch: error: QOSMaxWallDurationPerJobLimit\nJob violates policy (job submit limit, ...)")
    with pytest.raises(UserError, match="refused 1 run.*QOSMaxWallDurationPerJobLimit"):
        sweep(jobs, max_array_size=2)
    assert [job.slot.finished for job in jobs] == [True, True, False]


def test_more_processes_than_gpus_are_refused_before_submission(cluster, jobs):
    with pytest.raises(UserError, match="compute.processes is 4.*slurm.gpus_per_node: 4"):
        slurm.train_on_slurm(jobs, Compute(processes=4), Slurm(gpus_per_node=1))
    assert cluster.scripts == []
    slurm.train_on_slurm(jobs[:1], Compute(processes=4), Slurm(gpus_per_node=0, options={"gres": "gpu:4"}))
    assert jobs[0].slot.finished
