"""sources.safetensors: what a model keeps of its training images, so that a new site can be held against them."""

from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from mdsdi.evaluation.calibration import Calibration
from mdsdi.evaluation.model_folder import STATISTICS_FILE, part_of
from mdsdi.methods.shared.linear import LinearHead
from mdsdi.sites.rehearsal import Rehearsal
from mdsdi.sites.sample import Sample
from mdsdi.spec.records import as_record, read_arrays, sealed_arrays


@dataclass(frozen=True)
class Findings:
    """`misses` has, for each source held out, its expected accuracy minus the true one, in points.

    `head_calibration` is the model's own, unless a probe stands for the model.
    A fine-tuned model's features are divided by `scale`. Frozen ones are brought to length 1.
    """

    sites: list[str]
    familiar_distance: float
    head_calibration: Calibration
    misses: list[float]
    rehearsal: Rehearsal
    scale: float = 1.0


@dataclass(frozen=True)
class Statistics:
    """`head` is the model's own, or a probe that stands for a model that is not linear in the features."""

    sample: Sample
    head: LinearHead
    findings: Findings


def statistics_bytes(statistics: Statistics) -> bytes:
    """The content of STATISTICS_FILE."""
    sample = statistics.sample
    arrays = {
        "features": sample.features.astype(np.float16),
        "labels": sample.labels.astype(np.int32),
        "sites": sample.sites.astype(np.int32),
        **statistics.head._asdict(),
    }
    return sealed_arrays("sources", arrays, asdict(statistics.findings))


def read_statistics(model_file: Path) -> Statistics | None:
    """The statistics beside this model, if it has them."""
    file = part_of(model_file, STATISTICS_FILE)
    if file is None:
        return None
    arrays, header = read_arrays(file, "sources")
    sample = Sample(arrays["features"].astype(np.float32), arrays["labels"], arrays["sites"])
    return Statistics(sample, LinearHead(arrays["weight"], arrays["bias"]), as_record(Findings, header, file))
