"""No command loses or mixes up what another made."""

import errno
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch

import mdsdi
from mdsdi.spec.records import read_arrays, write_arrays
from tests.harness import ROOT, TINY, in_new_process
from tests.pictures import make_folder
from tests.projects import set_params
from tests.vision_models import save_model

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("[!.]*") if file.is_file()}


@pytest.mark.parametrize("name", ["inspect", "adapt", "evaluate", "audit", "check", "train"])
def test_no_command_replaces_what_compare_wrote(name, cli, comparison, model, photos, vit):
    command = {
        "inspect": ["inspect", model, photos / "a", "--out", comparison],
        "adapt": ["adapt", model, photos / "a", "--out", comparison],
        "evaluate": ["evaluate", model, photos, "--out", comparison],
        "audit": ["data", "audit", photos, "--backbone", vit, "--out", comparison],
        "check": ["data", "check", photos, "--out", comparison],
        "train": ["train", "--data", photos, "--frozen", "-S", f"frozen.arch={vit}", "--force", "--out", model],
    }[name]
    before = contents(comparison)
    code, _, errors = cli(*command)
    assert before.items() <= contents(comparison).items()
    if name != "adapt":  # whose files have other names
        assert code == 1 and "`mdsdi compare`" in errors and "Choose another --out" in errors


def test_a_ledger_that_names_no_command_still_guards_its_files(cli, comparison, photos):
    ledger = comparison / ".mdsdi-outputs.json"
    ledger.write_text(json.dumps({"files": json.loads(ledger.read_text())["files"]}))
    assert "`mdsdi compare`" in cli("data", "check", photos, "--out", comparison)[2]


def test_a_command_never_replaces_its_own_input(cli, model, tmp_path):
    make_folder(tmp_path / "out", domains="e", count=2)
    assert cli("evaluate", model, "out", "--out", "out")[0] == 0
    code, _, errors = cli("evaluate", model, "out/predictions.csv", "--out", "out")
    assert code == 1 and "which this command reads" in errors


def test_gc_leaves_another_projects_runs_in_a_shared_store(cli, photos, tmp_path, monkeypatch):
    def enter(name, seeds):
        (tmp_path / name).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / name)
        Path("params.yaml").write_text("version: 1\n")
        grid = {"datasets": ["own"], "test_envs": ["own/a"], "methods": ["erm"], "seeds": seeds}
        set_params(Path(), **TINY, grid=grid, own_datasets={"own": {"source": str(photos), "backbone": "convnet"}})

    def runs():
        return {file.parent.name for file in tmp_path.glob("store/runs/*/result.json")}

    enter("theirs", [0, 1])
    assert cli("sweep")[0] == 0
    theirs = runs()
    enter("ours", [1, 2, 3])
    assert cli("sweep")[0] == 0 and len(runs()) == 4
    enter("ours", [3])
    code, said, _ = cli("gc", "-y")
    assert code == 0 and theirs < runs() and len(runs()) == 3 and "theirs has used them" in said
    assert cli("gc", "-y", "--cache")[0] == 0 and len(runs()) == 3
    shutil.rmtree(tmp_path / "store/projects")  # as in a store that an earlier release filled
    assert "nothing says whose they are" in cli("gc", "-y")[1] and len(runs()) == 3


def killed_at(change, out, command):
    """Run `command` in a fork, which is killed as it begins that change to `out`. False if it made fewer."""
    if pid := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert code in (0, -signal.SIGKILL)
        return code != 0
    changes = []

    def count(event, arguments):
        is_write = event == "open" and isinstance(arguments[2], int) and arguments[2] & os.O_WRONLY
        path = str(arguments[0]) if is_write or event in ("os.rename", "os.remove") else ""
        if path.startswith(str(out)) and ".unfinished" not in path:
            changes.append(event)
            if len(changes) == change:
                os.kill(os.getpid(), signal.SIGKILL)

    try:
        signal.alarm(120)
        sys.addaudithook(count)
        command()
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.parametrize(
    ("name", "stride"),
    [("train", 4), *(pytest.param(name, 1, marks=pytest.mark.slow) for name in ("compare", "train", "adapt"))],
)
def test_a_kill_leaves_the_old_model_whole_or_the_new_one(name, stride, cli, photos, vit, model, tmp_path):
    # A fork of this process could hang on the threads that other tests have left.
    assert in_new_process(kill_again_and_again, name, stride, photos, vit, model, tmp_path) == 0


def kill_again_and_again(name, stride, photos, vit, model, tmp_path):
    os.environ["MDSDI_STORE"] = str(tmp_path / "store")
    out = tmp_path / "out"
    folder = out / "model" if name == "compare" else out
    save_model(tmp_path / "other", "dinov2")
    if name == "adapt":
        mdsdi.compare(photos, "second", ["probe"], backbones=["other"])

    def write(is_new):
        backbone = tmp_path / "other" if is_new else vit
        if name == "compare":
            mdsdi.compare(photos, out, ["probe"], backbones=[backbone])
        elif name == "train":
            settings = {"frozen.arch": str(backbone), "frozen.steps": 2}
            mdsdi.train(photos, out, "a", "erm", frozen=True, settings=settings, force=True)
        else:
            mdsdi.adapt("second/model" if is_new else model, photos / "a", out)

    def state():
        answers = mdsdi.load(folder).predict([photos / "a/cat/0.png", photos / "b/dog/0.png"]).tolist()
        return answers, {file.name: file.read_bytes() for file in folder.glob("[!.]*.*")}

    write(is_new=True)
    new = state()
    write(is_new=False)
    old = state()
    shutil.copytree(out, tmp_path / "old")
    outcomes = []
    while killed_at(1 + stride * len(outcomes), out, lambda: write(is_new=True)):
        outcomes.append(state())
        assert outcomes[-1] in (old, new), f"after kill {len(outcomes)}"
        if len(outcomes) == 1:
            write(is_new=True)
            assert state() == new and [path.name for path in out.rglob(".*")] == [".mdsdi-outputs.json"]
        shutil.rmtree(out)
        shutil.copytree(tmp_path / "old", out)
    assert old != new and old in outcomes and new in outcomes


def test_another_models_encoder_is_refused(cli, model, photos):
    arrays, _ = read_arrays(model / "encoder.safetensors", "encoder")
    write_arrays(model / "encoder.safetensors", "encoder", {name: -array for name, array in arrays.items()})
    code, _, errors = cli("evaluate", model, photos)
    assert code == 1 and "encoder.safetensors is not the one that was written with" in errors


@pytest.mark.parametrize("damage", ["changed", "gone"])
def test_a_changed_or_missing_calibration_is_refused_with_a_way_on(damage, cli, model, photos):
    file = model / "calibration.json"
    values = json.loads(file.read_text())
    file.write_bytes(json.dumps(values, indent=2).encode().replace(b"\n", b"\r\n"))
    assert cli("predict", model, photos / "a")[0] == 0, "other line ends change no value"
    if damage == "gone":
        file.unlink()
    else:
        file.write_text(json.dumps(values | {"temperature": values["temperature"] + 1}))
    code, said, errors = cli("predict", model, photos / "a")
    assert (code, said) == (1, "") and "mdsdi adapt MODEL --sources DATA --out DIR" in errors
    assert cli("adapt", model, "--sources", photos, "--out", "mended")[0] == 0
    assert mdsdi.load("mended").calibration


@pytest.mark.parametrize("name", ["model.safetensors", "encoder.safetensors"])
def test_a_git_lfs_pointer_is_named(name, cli, model, photos):
    (model / name).write_text(POINTER)
    code, _, errors = cli("predict", model, photos / "a")
    assert code == 1 and "git lfs pull" in errors and "Delete" not in errors


def test_a_zipped_or_damaged_model_gets_no_advice_to_delete_it(cli, model, photos):
    code, _, errors = cli("predict", shutil.make_archive("model", "zip", model), photos / "a")
    assert code == 1 and "is an archive. Unpack it" in errors
    os.truncate(model / "model.safetensors", 100)
    code, _, errors = cli("predict", model, photos / "a")
    assert code == 1 and "Restore it from a copy" in errors and "Delete" not in errors


def test_a_full_disk_blames_the_file_that_is_written(cli, model, photos, monkeypatch):
    def full(source, destination, *_):
        names = (None, None, None) if hasattr(source, "read") else (source, None, destination)
        raise OSError(errno.ENOSPC, "No space left on device", *names)

    monkeypatch.setattr(shutil, "copyfile", full)
    monkeypatch.setattr(shutil, "copyfileobj", full)
    code, _, errors = cli("adapt", model, photos / "a", "--out", "adapted")
    assert code == 1 and "The disk is full (adapted/encoder.safetensors)" in errors
    assert not list(Path("adapted").iterdir())


def test_only_cuda_is_sent_values_without_waiting(monkeypatch):
    sources = [file for file in (ROOT / "mdsdi").rglob("*.py") if "non_blocking=True" in file.read_text()]
    assert sources == []
    from mdsdi.util.transfer import sent

    waits = {}

    def noted(values, target, non_blocking=False):
        waits[target] = not non_blocking
        return values

    monkeypatch.setattr(torch.Tensor, "to", noted)
    devices = [torch.device(name) for name in ("cuda", "mps")]
    for device in devices:
        sent(torch.zeros(1), device)
    assert [waits[device] for device in devices] == [False, True]
