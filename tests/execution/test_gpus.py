"""Which GPUs a run gets, with torch's answer and the launcher's processes as stand-ins."""

import os
import subprocess
import sys

import pytest
import torch

from mdsdi.errors import UserError
from mdsdi.execution import launch, local
from mdsdi.spec.config import Compute
from mdsdi.spec.records import write_record
from tests.harness import ROOT, make_job, train


@pytest.fixture
def torch_sees(monkeypatch):
    def see(count, visible=None):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        if visible:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    return see


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (Compute(), [["4"], ["5"], ["6"], ["7"]]),
        (Compute(processes=2), [["4", "5"], ["6", "7"]]),
        (Compute(processes=4, runs_per_gpu=2), [["4", "5", "6", "7"]] * 2),
        (Compute(jobs=5), [["4"], ["5"], ["6"], ["7"], ["4"]]),
    ],
)
def test_gpus_are_dealt_to_runs(compute, expected, torch_sees):
    torch_sees(4, "4,5,6,7")
    assert local.seats(compute, []) == expected


def test_gpus_are_found_without_nvidia_smi(torch_sees, tmp_path, monkeypatch):
    torch_sees(2)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert local.seats(Compute(device="cuda", processes=2), []) == [["0", "1"]]


def test_a_gpu_that_torch_cannot_use_is_no_gpu(torch_sees, photos, tmp_path, monkeypatch):
    torch_sees(0)
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: A card'\necho 'GPU 1: A card'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert local.seats(Compute(jobs=1), []) == [[]]
    job = make_job(tmp_path, photos, compute={"device": "cuda", "processes": 2})
    for start in (lambda: local.seats(job.compute, [job]), lambda: launch.carry_out(job)):
        with pytest.raises(UserError, match="compute.device is cuda, but torch .* finds no GPU"):
            start()


def test_a_saved_accelerate_config_does_not_change_a_runs_gpus(torch_sees, photos, tmp_path, monkeypatch):
    from accelerate.commands import launch as launcher
    from accelerate.commands.config import config_args
    from accelerate.utils import prepare_multi_gpu_env

    saved = tmp_path / "default_config.yaml"
    saved.write_text("compute_environment: LOCAL_MACHINE\ndistributed_type: MULTI_GPU\ngpu_ids: 0,1\n")
    for module in (launcher, config_args):
        monkeypatch.setattr(module, "default_config_file", str(saved))
    job, workers = make_job(tmp_path, photos, compute={"processes": 2}), {}
    torch_sees(2, "6,7")
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_, **__: True)

    def in_place_of_the_launcher(command, env, **_):
        arguments = launcher._validate_launch_command(launcher.launch_command_parser().parse_args(command[3:]))[0]
        monkeypatch.setattr(os, "environ", env)
        workers.update(prepare_multi_gpu_env(arguments))
        raise KeyboardInterrupt

    monkeypatch.setattr(subprocess, "Popen", in_place_of_the_launcher)
    with pytest.raises(KeyboardInterrupt):
        launch.carry_out(job)
    assert workers["CUDA_VISIBLE_DEVICES"] == "6,7"


def test_stored_runs_need_no_torch(photos, tmp_path):
    train(job := make_job(tmp_path, photos))
    write_record(tmp_path / "job.json", "job", job)
    script = (
        "import sys, pathlib; from mdsdi.execution.local import Job, train_locally; "
        "from mdsdi.spec.records import read_record; job = read_record(pathlib.Path(sys.argv[1]), 'job', Job); "
        "train_locally([job], job.compute); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "job.json"], cwd=ROOT) == b"False\n"
