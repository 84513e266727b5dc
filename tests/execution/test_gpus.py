"""Which GPUs a run gets, with torch's answer and the launcher's processes as stand-ins."""

import ctypes
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from mdsdi.errors import UserError
from mdsdi.execution import estimate, launch, local
from mdsdi.spec.config import Compute
from mdsdi.spec.records import write_record
from mdsdi.training import hardware
from tests.harness import ROOT, make_job, own_config, train


@pytest.fixture
def torch_sees(monkeypatch):
    def see(count, visible=None):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "get_arch_list", list)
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


@pytest.fixture
def driver(monkeypatch):
    """NVIDIA's library, as far as we ask it: the CUDA version that it runs, and one GPU unless all are hidden."""

    def install(version, gpus=1):
        def answer(value):
            return lambda pointer: setattr(pointer.contents, "value", value) or 0

        library = SimpleNamespace(
            cuDriverGetVersion=answer(version), cuInit=lambda flags: 0 if gpus else 100, cuDeviceGetCount=answer(gpus)
        )
        load = ctypes.CDLL
        monkeypatch.setattr(ctypes, "CDLL", lambda name, **how: library if "cuda" in str(name) else load(name, **how))

    return install


@pytest.mark.parametrize(
    ("version", "built_for", "advice"),
    [(12020, "13.0", "cu126"), (13000, None, "CPU alone.*cu130"), (11040, "13.0", "driver is too old. Update it")],
)
def test_a_gpu_that_this_torch_cannot_see_stops_the_run(version, built_for, advice, torch_sees, driver, monkeypatch):
    torch_sees(0)
    driver(version)
    monkeypatch.setattr(torch.version, "cuda", built_for)
    for start in (lambda compute: local.seats(compute, []), hardware.device_for):
        with pytest.raises(UserError, match=f"{advice}.*compute.device: cpu"):
            start(Compute())
        start(Compute(device="cpu"))


def test_a_driver_whose_gpus_are_hidden_is_no_fault(torch_sees, driver):
    torch_sees(0, "-1")
    driver(12020, gpus=0)
    assert hardware.device_for(Compute()).type == "cpu"


@pytest.mark.parametrize(
    ("built", "capability", "advice"),
    [
        ("sm_75 sm_80 sm_90 compute_120", (7, 0), "cu126"),
        ("sm_70 sm_90", (12, 0), "newest build for CUDA 13"),
        ("sm_75 sm_80 sm_86", (8, 9), None),
        ("sm_90a compute_90", (10, 0), None),
    ],
)
def test_a_gpu_that_this_torch_has_no_code_for_stops_the_run(built, capability, advice, torch_sees, monkeypatch):
    torch_sees(1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "card")
    if advice:
        with pytest.raises(UserError, match=f"no code for the card.*{advice}"):
            local.seats(Compute(), [])
    else:
        assert local.seats(Compute(), []) == [["0"]]


def test_small_networks_share_a_gpu_and_large_ones_do_not(torch_sees, photos, tmp_path, monkeypatch):
    torch_sees(2)
    monkeypatch.setattr(local, "usable_cores", lambda: 32)
    crews = []
    monkeypatch.setattr(local._Crew, "complete", lambda crew: crews.append((len(crew.waiting), crew.free_seats)))
    small = [make_job(tmp_path, photos, seed=seed) for seed in range(3)]
    large = make_job(tmp_path, photos, own_datasets={"own": {"backbone": "resnet"}}, resnet={"weights": "none"})
    local.train_locally([large, *small], Compute())
    assert crews == [(3, [["0"], ["1"]] * local.SMALL_RUNS_PER_GPU), (1, [["0"], ["1"]])]


def test_beside_a_gpu_a_sweep_times_its_steps_in_another_process(photos, tmp_path, monkeypatch):
    job = make_job(tmp_path, photos, convnet={"steps": 10**8})
    monkeypatch.setattr(estimate, "visible_gpus", lambda device: ["0"])
    monkeypatch.setattr("mdsdi.training.stopwatch.Stopwatch.__init__", lambda *_: pytest.fail("timed in the parent"))
    assert estimate.forecast([job], own_config(photos)).startswith("Expected time on this machine")
