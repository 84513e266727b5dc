"""Every command that writes or deletes, aimed at the user's files, and killed at each of its writes."""

import os
import shutil
import stat
from itertools import count
from pathlib import Path

import pytest

from tests.cli.test_commands import SMALL
from tests.cli.test_import_domainbed import write_sweep
from tests.harness import ROOT, TINY
from tests.pictures import write_files
from tests.projects import set_params, shell

KEPT = ROOT / "tests/stored/v1/run"
# Each command, and a name that it writes.
COMMANDS = {
    "train": ("train --data PHOTOS --method erm --out out --force SMALL", "model.safetensors"),
    "evaluate": ("evaluate KEPT PHOTOS --out out", "report.html"),
    "compare": (
        "compare PHOTOS --methods erm --seeds 0 --out out -S frozen.arch=VIT -S frozen.steps=1",
        "model/result.json",
    ),
    "import-domainbed": ("import-domainbed sweep --out out", "README.md"),
    "runs tables": ("runs tables records --out out", "all.tex"),
    "init": ("init out", "params.yaml"),
}
THEIRS = ["notes.txt", "model/mine.pt", "method.py", ".unfinished/runs/notes.txt", "dvclive/metrics.json", "data/x.csv"]


class Killed(BaseException):
    pass


def plant(folder, names):
    """Returns a check that these files are still whole."""
    write_files(Path(folder), {name: f"the user's {name}".encode() for name in names})
    return lambda: all(Path(folder, name).read_text() == f"the user's {name}" for name in names)


def killed_at(number, cli, words):
    """Run until just before that rename or deletion. As after a real kill, nothing is cleaned up. True if it died."""
    calls = count()

    def mortal(function):
        def call(*arguments, **options):
            if next(calls) >= number:
                raise Killed
            return function(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename", "unlink", "rmdir"):
            patch.setattr(os, name, mortal(getattr(os, name)))
        try:
            cli(*words)
        except Killed:
            return True
    return False


@pytest.fixture
def project(cli, photos):
    shutil.copy(ROOT / "params.yaml", "params.yaml")
    set_params(Path(), **TINY, own_datasets={"own": {"source": str(photos), "backbone": "convnet"}})
    set_params(
        Path(),
        grid={"datasets": ["own"], "test_envs": ["own/a"], "methods": ["erm"], "ablations": [], "ablation_envs": []},
    )
    assert cli("sweep")[0] == cli("runs", "export")[0] == 0
    return cli


@pytest.fixture
def words(request, cli, photos, vit):
    text = COMMANDS[request.param][0]
    if "records" in text:
        request.getfixturevalue("project")
    if "sweep" in text:
        write_sweep(Path("sweep"), algorithms=["ERM"])
    for name, value in {"PHOTOS": photos, "KEPT": KEPT, "VIT": vit, "SMALL": " ".join(SMALL)}.items():
        text = text.replace(name, str(value))
    return text.split()


@pytest.mark.parametrize(
    ("words", "taken"), [(name, taken) for name, (_, taken) in COMMANDS.items()], indirect=["words"]
)
def test_a_name_that_is_taken_is_refused_and_other_files_stay(words, taken, cli):
    whole = plant("out", [*THEIRS, taken])
    code, _, error = cli(*words)
    assert code == 1 and "out" in error and whole()
    Path("out", taken).unlink()
    whole = plant("out", THEIRS)
    assert cli(*words)[0] == cli(*words)[0] == 0 and whole()
    Path("out", taken).unlink()  # a hard link must not carry the edit elsewhere
    edited = plant("out", [taken])
    cli(*words)
    assert edited() and whole()


@pytest.mark.parametrize("words", ["train", "evaluate", "import-domainbed", "init"], indirect=True)
@pytest.mark.slow
def test_a_kill_at_any_write_loses_nothing_and_the_command_can_be_repeated(words, cli):
    assert cli(*words)[0] == 0
    for number in count(0, 1 if words[0] == "evaluate" else 5):
        shutil.rmtree("out")
        whole = plant("out", THEIRS)
        if not killed_at(number, cli, words):
            break
        assert whole() and cli(*words)[0] == 0 and whole(), number
    assert number > 4


def test_gc_removes_only_what_we_wrote_even_if_it_is_killed(project):
    [first, *_] = sorted(Path("store/runs").iterdir())
    [dataset] = Path("store/datasets").iterdir()
    names = [
        "notes.txt",
        "runs/mine/model.safetensors",
        f"runs/{first.name}/plot.png",
        "datasets/mine/a.jpg",
        "slurm/1/log",
    ]
    whole = plant("store", [*names, f"datasets/{dataset.name}/notes.txt"])
    set_params(Path(), grid={"seeds": [7]})
    assert killed_at(3, project, ["gc", "--yes"]) and whole()
    assert project("gc", "--yes")[0] == 0 and whole() and not list(Path("store").rglob("result.json"))


@pytest.mark.slow
def test_gc_keeps_the_runs_that_the_grid_builds_on(project):
    set_params(Path(), grid={"methods": ["eoa"], "seeds": [0]}, eoa={"members": 2})
    assert "1 of 1 runs to train, and 2 that they build on" in project("sweep")[1]
    assert project("gc", "--yes")[0] == 0 and len(list(Path("store/runs").iterdir())) == 3


def test_exporting_records_replaces_no_file(project):
    [name, *_] = [str(file.relative_to("records")) for file in Path("records").rglob("*.json")]
    whole = plant("records", [name, "notes.json"])
    assert project("runs", "export")[0] == 0 and whole()


def test_profile_keeps_a_link_and_its_permissions_and_a_kill_keeps_the_file(cli):
    shutil.copy(ROOT / "params.yaml", "shared.yaml")
    os.chmod("shared.yaml", 0o660)
    os.symlink("shared.yaml", "params.yaml")
    assert (
        killed_at(0, cli, ["profile", "digits"])
        and Path("params.yaml").read_bytes() == (ROOT / "params.yaml").read_bytes()
    )
    assert cli("profile", "digits")[0] == 0 and "profile: digits" in Path("shared.yaml").read_text()
    assert Path("params.yaml").is_symlink() and stat.S_IMODE(os.stat("shared.yaml").st_mode) == 0o660


def test_init_in_a_new_repository_commits_none_of_the_users_files(cli, tmp_path):
    whole = plant("out", ["notes.txt", "README.md"])
    shell(tmp_path / "out", "git init -q && git add notes.txt")
    assert cli("init", "out")[0] == 0 and whole()
    committed = shell(tmp_path / "out", "git ls-tree --name-only HEAD").split()
    assert "params.yaml" in committed and "notes.txt" not in committed
