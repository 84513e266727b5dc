"""Run by `accelerate launch`: every job file in a folder, in one set of processes."""

import sys
from pathlib import Path

import torch

from mdsdi.spec.records import read_record
from mdsdi.training.job import Job
from mdsdi.training.worker import attempt

if __name__ == "__main__":
    for file in sorted(Path(sys.argv[1]).glob("*.json")):
        job = read_record(file, "job", Job)
        assert attempt(job) == 0, job.slot.failure_file.read_text()
    torch.distributed.destroy_process_group()
