import pytest

from mdsdi.errors import UserError
from mdsdi.training.job import in_phases
from tests.harness import make_job, script_validation, train
from tests.pictures import make_folder

RULE = {"report": {"selection": "leave_one_out"}, "convnet": {"steps": 3, "validate_every": 1}}
# By domain and step. The test domain peaks at step 1 and source validation at 3; b, c and d average 50, 60 and 55.
LEFT_OUT = {"a": [99, 0, 0], "b": [90, 60, 55], "c": [30, 50, 55], "d": [30, 70, 55]}


def test_the_step_is_chosen_by_the_left_out_sources_alone(photos, tmp_path, monkeypatch):
    def scripted(scorer, domains):
        done = int(next(iter(scorer.method.optimizers["main"].state.values()))["step"])
        if len(domains) > 1:
            return 10.0 * done, 1.0
        return LEFT_OUT["abcd"[scorer.images.dataset.domains[domains[0][0]]]][done - 1], 1.0

    script_validation(monkeypatch, scripted)
    result = train(make_job(tmp_path, photos, **RULE))
    assert ([entry.score for entry in result.history], result.selected_step) == ([50, 60, 55], 2)
    assert all(entry.held_out_accuracy is None for entry in result.history)


def test_four_domains_need_six_more_runs(photos, tmp_path):
    first, second = in_phases([make_job(tmp_path, photos, test_env=domain, **RULE) for domain in "abcd"])
    assert (sorted("".join(job.spec.held_out) for job in first), len(second)) == (
        ["ab", "ac", "ad", "bc", "bd", "cd"],
        4,
    )


def test_one_source_is_refused(tmp_path):
    with pytest.raises(UserError, match="needs two"):
        in_phases([make_job(tmp_path, make_folder(tmp_path / "two", domains="ab"), **RULE)])
