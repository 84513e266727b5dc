"""A whole ERM run on the full Rotated-MNIST: 100 steps and one validation, which is a fiftieth of the paper's run."""

import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks import baseline
from benchmarks.timing import Result, compare
from mdsdi.data.loading import step_rows
from mdsdi.data.prepare import ensure_dataset
from mdsdi.data.recipe import recipe_for
from mdsdi.data.splits import source_rows, validation_mask
from mdsdi.data.stored import StoredDataset
from mdsdi.models.backbone import Execution
from mdsdi.planning.params import parse_config
from mdsdi.planning.planner import Planner
from mdsdi.spec.runs import RunSpec
from mdsdi.store import Store
from mdsdi.training.job import Job
from mdsdi.training.worker import attempt

EVALUATION_BATCH = 64
STEPS = 100


def plain_run(dataset: StoredDataset, spec: RunSpec, device: str) -> None:
    """As released: every split of every domain is evaluated at each checkpoint. So short a run skips step 0's."""
    images = torch.from_numpy(dataset.digit_pixels()).float().div_(255).to(device)
    labels = torch.from_numpy(dataset.labels).to(device)
    mask = validation_mask(dataset, 0, 0.2)
    splits = {domain: source_rows(dataset, mask, domain) for domain in dataset.info.domains}
    sources = [train for domain, (train, _) in splits.items() if domain != spec.test_env]
    with torch.device(device):
        model = baseline.ERM(lambda _: baseline.convnet(1), 128, 10, len(sources), spec.backbone.lr, {})
    for step in range(spec.backbone.steps + 1):
        if step and step % spec.backbone.validate_every == 0:
            with torch.no_grad():
                for split in (split for pair in splits.values() for split in pair):
                    for rows in torch.from_numpy(split).split(EVALUATION_BATCH):
                        (model(images[rows]).argmax(1) == labels[rows]).sum().item()
        if step < spec.backbone.steps:
            drawn = np.split(step_rows(sources, spec.backbone.batch_size, 0, step), len(sources))
            model.update([(images[rows], labels[rows]) for rows in drawn], step)


def whole_run(data_root: str | None, device: str, execution: Execution) -> Result:
    compute = {"threads": torch.get_num_threads(), "device": device, "compile": execution.compile}
    precision = "bf16" if execution.bf16 else "float32"
    values = {"grid": {"digits": "full"}, "data": {"root": data_root}, "convnet": {"steps": STEPS}}
    config = parse_config(values | {"compute": compute | {"cudnn_tf32": True}, "training": {"precision": precision}})
    spec = Planner(config, "erm").spec("rotated_mnist", "rot30", 0)
    with tempfile.TemporaryDirectory() as store:
        dataset = StoredDataset(ensure_dataset(Store(Path(store)), recipe_for(config, "rotated_mnist")))
        job = Job("erm", spec, config.compute, store, str(dataset.folder), dataset.info.fingerprint)
        result = compare(
            lambda: lambda: plain_run(dataset, spec, device), lambda: lambda: attempt(job), 1, warm_up=False
        )
        assert job.slot.finished, job.slot.failure()
    return result
