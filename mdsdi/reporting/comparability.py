"""Whether a measured number may be judged against a published one, and the judgement."""

import math

from mdsdi.evaluation.results import ScoredRun
from mdsdi.reporting.published import Published
from mdsdi.reporting.statistics import spread
from mdsdi.reporting.study import Estimate, Study
from mdsdi.spec.backbone_config import PAPER_WEIGHTS, ConvNet, ResNet
from mdsdi.spec.config import Augmentation, Training
from mdsdi.spec.data_config import Data

PAPER_SEEDS = 3
ARM_RESNET_BATCH_SIZE = 8
ROUNDING = 0.05


def departures(study: Study, runs: list[ScoredRun]) -> list[str]:
    """The ways in which these runs are not the paper's. Empty if they are."""
    found = [reason for run in runs for reason in _run_departures(study, run)]
    if len({run.seed for run in runs}) < PAPER_SEEDS:
        found.append("seeds")
    if study.rule != "validation" or any(run.result.spec.leave_one_out for run in runs):
        found.append("selection")
    return list(dict.fromkeys(found))


def _run_departures(study: Study, run: ScoredRun) -> list[str]:
    spec, info = run.result.spec, study.results[run.result.spec.dataset].info
    backbone, digits = spec.backbone, info.digit_shape is not None
    paper = ConvNet() if digits else ResNet()
    network = ("convnet", ConvNet.width) if digits else (ResNet.arch, None)
    batch_size = ARM_RESNET_BATCH_SIZE if spec.method == "arm" and not digits else paper.batch_size
    same = {
        "budget": backbone.steps == paper.steps and (run.draw > 0 or backbone.batch_size == batch_size),
        "augmentation": spec.augmentation == Augmentation(),
        "network": backbone.kind != "frozen"
        and (backbone.arch, backbone.width) == network
        and backbone.image_size == paper.image_size,
        "data": info.as_published and spec.validation_fraction == Data.validation_fraction,
        "weights": digits or backbone.weights in (PAPER_WEIGHTS, "timm/resnet50.tv_in1k"),
        "training": spec.training == Training(precision=spec.training.precision) and spec.wrapped_name == spec.method,
    }
    return [name for name, is_same in same.items() if not is_same]


def verdict(study: Study, measured: Estimate, published: Published) -> str:
    """Within the errors: at most two combined standard errors apart, allowing for the paper's rounding."""
    if measured.problem:
        return measured.problem
    if (reasons := departures(study, measured.runs)) not in ([], ["seeds"]):
        return f"not comparable: {', '.join(reasons)}"
    seeds, own_error = len(measured.values), spread(measured.values, "standard_error") or 0
    if seeds < PAPER_SEEDS:
        # Too few to know their own spread, so they borrow the paper's, which is its sample SD times √2 / 3.
        own_error = max(own_error, (published.spread or 0) * 3 / math.sqrt(2 * seeds))
    difference = measured.mean - published.accuracy
    close = abs(difference) <= 2 * math.hypot(own_error, published.spread or 0) + ROUNDING
    judgement = "within the errors" if close else "above" if difference > 0 else "below"
    return judgement if seeds >= PAPER_SEEDS else f"{judgement} ({seeds} of {PAPER_SEEDS} seeds)"
