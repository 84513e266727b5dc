"""What can be computed again is, and what cannot is refused by its digest."""

import io
import shutil
from pathlib import Path

import pytest

import mdsdi
from mdsdi import store
from mdsdi.errors import UserError
from tests.harness import ROOT, make_job, train


def cut_short(file):
    file.write_bytes(file.read_bytes()[:-40])


def zero_the_end(file):
    file.write_bytes(file.read_bytes()[:-400] + bytes(400))


def rename_a_class(file):
    file.write_bytes(file.read_bytes().replace(b"cat", b"cow"))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name != "progress.json"}


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.safetensors", cut_short),
        ("model.safetensors", zero_the_end),
        ("model.safetensors", Path.unlink),
        ("predictions.safetensors", Path.unlink),
        ("result.json", cut_short),
        ("result.json", Path.unlink),
    ],
)
def test_a_stored_run_that_lost_a_file_is_trained_again_with_a_note(name, damage, photos, tmp_path, capsys):
    train(job := make_job(tmp_path, photos))
    whole = contents(job.slot.folder)
    assert job.slot.finished and "Warning" not in capsys.readouterr().err
    damage(job.slot.folder / name)
    assert not job.slot.finished and job.slot.state == "unfinished"
    train(job)
    assert job.slot.finished and contents(job.slot.folder) == whole
    assert capsys.readouterr().err.count(f"its {name} is") == 1


def test_a_large_model_is_checked_for_its_length_and_one_that_ships_by_its_digest(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "ALWAYS_DIGESTED_BYTES", 0)
    for held_out, damage in (("a", cut_short), (None, zero_the_end)):
        train(job := make_job(tmp_path, photos, test_env=held_out))
        damage(job.slot.folder / "model.safetensors")
        assert not job.slot.finished


def test_a_run_of_a_newer_release_is_not_replaced(photos, tmp_path):
    train(job := make_job(tmp_path, photos))
    file = job.slot.folder / "result.json"
    file.write_text(newer := file.read_text().replace('"version": 1', '"version": 9', 1))
    with job.slot.claim():
        assert job.slot.finished and file.read_text() == newer


@pytest.fixture(scope="module")
def frozen_model(photos, vit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MDSDI_STORE", str(folder / "store"))
        settings = {"frozen": {"arch": str(vit), "steps": 2}}
        mdsdi.train(photos, folder / "run", method="erm", frozen=True, settings=settings)
    return folder / "run"


@pytest.mark.parametrize(
    ("name", "damage"),
    [("encoder.safetensors", zero_the_end), ("model.safetensors", zero_the_end), ("model.safetensors", rename_a_class)],
)
def test_a_changed_saved_model_is_refused_by_its_digest(name, damage, frozen_model, photos, cli):
    damage(Path(shutil.copytree(frozen_model, "run")) / name)
    code, said, error = cli("predict", "run", photos / "a/cat")
    assert (code, said) == (1, "") and name in error and "digest" in error
    with pytest.raises(UserError, match="digest"):
        mdsdi.load("run")


def test_a_released_model_has_no_digest_and_opens():
    released = ROOT / "tests/stored/v1/run"
    assert b"content_sha256" not in (released / "model.safetensors").read_bytes()
    assert mdsdi.load(released).classes and store.damage_in(released) is None


def test_gc_outside_a_project_lists_and_clears_the_cache(cli, frozen_model, monkeypatch):
    cache = shutil.copytree(frozen_model.with_name("store"), Path("home/mdsdi"))
    (cache / "notes.txt").write_text("mine")
    monkeypatch.delenv("MDSDI_STORE")
    monkeypatch.setenv("XDG_CACHE_HOME", "home")
    monkeypatch.setattr("sys.stdin", io.StringIO("n\n"))
    code, said, _ = cli("gc")
    assert code == 1 and "MB  dataset" in said and "MB  features" in said and list(cache.rglob("*.safetensors"))
    assert cli("gc", "--yes")[0] == 0
    assert [file.name for file in cache.rglob("*") if file.is_file() and file.stat().st_size] == ["notes.txt"]


def test_gc_in_the_wrong_folder_does_not_empty_a_named_store_unasked(cli, photos):
    train(job := make_job(Path("store").absolute(), photos))
    code, _, error = cli("gc", "--yes")
    assert code == 1 and "--cache" in error and job.slot.finished
    assert cli("gc", "--cache", "--yes")[0] == 0 and not job.slot.finished
