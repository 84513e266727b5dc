"""Run by `accelerate launch`: every job file in a folder, in one set of processes.

Beside each file, every process leaves the numbers of rows that its backbones were given and that they computed.
"""

import json
import os
import sys
from pathlib import Path

import torch

from mdsdi.models.backbone import Backbone, _Network
from mdsdi.spec.records import read_record
from mdsdi.training.job import Job
from mdsdi.training.worker import attempt

given, computed = [], []
features, forward = Backbone.features, _Network.forward
Backbone.features = lambda self, images: (given.append(len(images)), features(self, images))[1]
_Network.forward = lambda self, images, *rest, **named: (
    computed.append(len(images)),
    forward(self, images, *rest, **named),
)[1]

if __name__ == "__main__":
    for file in sorted(Path(sys.argv[1]).glob("*.json")):
        job = read_record(file, "job", Job)
        assert attempt(job) == 0, job.slot.failure_file.read_text()
        Path(job.store, f"{job.slot.key}.rows{os.environ['RANK']}").write_text(json.dumps([given, computed]))
        given.clear()
        computed.clear()
    torch.distributed.destroy_process_group()
