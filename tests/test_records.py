"""Stored files: their versions, and a run kept from version 1 of each format, which must open for ever."""

import json
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import mdsdi
from mdsdi.data.splits import read_split, validation_mask
from mdsdi.data.stored import StoredDataset
from mdsdi.errors import UserError, explain
from mdsdi.planning.grid import plan_stages
from mdsdi.planning.params import load_config
from mdsdi.spec.records import read_arrays
from mdsdi.spec.runs import read_result
from mdsdi.training import checkpoint
from mdsdi.util.files import write_file
from tests.harness import in_new_process

KEPT = Path(__file__).parent / "stored/v1"


def test_a_kept_run_opens_and_predicts_what_it_did(tmp_path):
    dataset, result, model = StoredDataset(KEPT / "dataset"), read_result(KEPT / "run"), mdsdi.load(KEPT / "run")
    files = [tmp_path / f"{row}.png" for row in dataset.rows_of(result.spec.test_env)]
    for file in files:
        file.write_bytes(dataset.content(int(file.stem)))
    probabilities = model.predict(files).numpy()
    predictions, _ = read_arrays(KEPT / "run/predictions.safetensors", "predictions")
    np.testing.assert_allclose(probabilities, json.loads((KEPT / "probabilities.json").read_text()), atol=1e-4)
    assert result.test_accuracy == pytest.approx(100 * np.mean(probabilities.argmax(1) == predictions["label"]))
    assert model.classes == result.classes == ["cat", "dog"]
    assert set(read_arrays(KEPT / "run/features.safetensors", "features")[0]) == {"Z_I", "Z_S", "label", "domain"}


def test_a_kept_split_checkpoint_and_params_yaml_open():
    assert np.array_equal(
        read_split(KEPT / "split.safetensors"), validation_mask(StoredDataset(KEPT / "dataset"), 0, 0.2)
    )
    assert checkpoint.restore(KEPT / "checkpoints", mdsdi.load(KEPT / "run").method).step == 3
    assert len(plan_stages(load_config(KEPT / "params.yaml"))) == 29


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("result.json", lambda b: b.replace(b'"version": 1', b'"version": 9'), "format version 9.*Upgrade mdsdi"),
        ("result.json", lambda b: b[:50], "result.json is damaged"),
        ("result.json", lambda b: b.replace(b'"status"', b'"state"'), "result.json is damaged"),
        ("model.safetensors", lambda b: b.replace(b'version\\": 1', b'version\\": 9'), "format version 9"),
        ("model.safetensors", lambda b: b[:-10], "model.safetensors is damaged"),
    ],
)
def test_a_newer_or_damaged_file_is_refused(name, change, message, tmp_path):
    folder = shutil.copytree(KEPT / "run", tmp_path / "run")
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    with pytest.raises(UserError, match=message):
        (read_result if name == "result.json" else mdsdi.load)(folder)


def write_beyond_the_limit(file):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    with pytest.raises(OSError) as failure:
        write_file(file, bytes(100_000))
    assert "The disk is full" in explain(failure.value)


def test_a_write_that_runs_out_of_room_leaves_the_old_file(tmp_path):
    write_file(tmp_path / "file", "old")
    assert in_new_process(write_beyond_the_limit, tmp_path / "file") == 0
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("file", "old")]
