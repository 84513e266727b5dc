import re

import pytest

import mdsdi
from mdsdi.errors import UserError
from mdsdi.planning.grid import plan_stages
from mdsdi.training.job import Outcome
from mdsdi.training.worker import attempt
from tests.harness import ROOT, make_job, own_config, same_bits, saved_weights, train

EXAMPLE = ROOT / "examples/logit_squeeze.py"


def test_it_trains_with_its_settings_and_loads_only_with_its_file(photos, tmp_path):
    job = make_job(tmp_path, photos, "mine", own_methods={"mine": str(EXAMPLE)}, mine={"weight": 2})
    result = train(job)
    assert result.spec.settings == {"weight": 2.0}
    assert "spread" in result.curves
    with pytest.raises(UserError, match="--method-file"):
        mdsdi.load(job.slot.folder)
    assert mdsdi.load(job.slot.folder, job.slot.folder / "method.py").method.settings.weight == 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("class Settings(", "class Settings((", "not valid Python"),
        ("@dataclass(frozen=True)\n", "", "@dataclass"),
        ("NonNegative = 0.1", "NonNegative = nothing", "line 16: NameError"),
    ],
)
def test_a_mistake_in_its_settings_stops_planning(old, new, message, tmp_path):
    (tmp_path / "mine.py").write_text(EXAMPLE.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        own_config(tmp_path, own_methods={"mine": str(tmp_path / "mine.py")})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("(Method[Settings])", "", "must define one subclass"),
        ("def loss", "def lose", "must define loss"),
        ("var(0)", "variance(0)", "mine.py, line 23"),
    ],
)
def test_a_mistake_in_its_code_fails_the_run_with_the_place(old, new, message, photos, tmp_path):
    (tmp_path / "mine.py").write_text(EXAMPLE.read_text().replace(old, new))
    job = make_job(tmp_path, photos, "mine", own_methods={"mine": str(tmp_path / "mine.py")})
    assert attempt(job) == Outcome.FAILED
    assert message in job.slot.failure()


def test_code_edited_after_planning_is_not_stored_under_the_old_name(photos, tmp_path):
    (tmp_path / "mine.py").write_text(EXAMPLE.read_text())
    job = make_job(tmp_path, photos, "mine", own_methods={"mine": str(tmp_path / "mine.py")})
    (tmp_path / "mine.py").write_text(EXAMPLE.read_text().replace("risk +", "risk -"))
    assert attempt(job) == Outcome.FAILED
    assert "code changed" in job.slot.failure()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("self(batch.images)", "self.featurizer(batch.images)", "line 21.*featurizer.*parts are: backbone, classifier"),
        ("batch.images", "batch.x", "A batch has images, labels"),
        ("def loss", "def lose", "must define loss"),
    ],
)
def test_planning_tries_a_step(old, new, message, tmp_path):
    (tmp_path / "mine.py").write_text(EXAMPLE.read_text().replace(old, new))
    grid = {"datasets": ["own"], "test_envs": ["own/a"], "methods": ["mine"]}
    with pytest.raises(UserError, match=message):
        plan_stages(own_config(tmp_path, own_methods={"mine": str(tmp_path / "mine.py")}, grid=grid))


def test_optimizers_that_pick_the_weights_that_train_get_the_backbone_after_the_heads_steps(photos, tmp_path):
    picking = """
    def make_optimizers(self):
        return {"main": self.adam([weight for weight in self.parameters() if weight.requires_grad])}
"""
    (tmp_path / "mine.py").write_text(EXAMPLE.read_text() + picking)
    values = {"training": {"head_steps": 1}}
    jobs = [
        make_job(tmp_path, photos, "mine", own_methods={"mine": str(file)}, **values)
        for file in (EXAMPLE, tmp_path / "mine.py")
    ]
    assert [train(job).status for job in jobs] == ["finished"] * 2 and same_bits(*map(saved_weights, jobs))


def test_the_manuals_subclass_of_mdsdi_trains_with_its_own_penalty(photos, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/methods.md").read_text(), re.DOTALL)
    (file := tmp_path / "cosine.py").write_text(next(block for block in blocks if "class Cosine" in block))
    values = {"own_methods": {"mine": str(file)}}
    squared, plain = (train(make_job(tmp_path, photos, "mine", **values, mine={"exponent": e})) for e in (2, 1))
    assert 0 < squared.curves["L_D"][0][1] < plain.curves["L_D"][0][1] <= 1
