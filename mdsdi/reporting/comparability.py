"""Whether a measured number may be judged against a published one, and the judgement."""

import math

from mdsdi.reporting.published import Published
from mdsdi.reporting.results import ScoredRun
from mdsdi.reporting.study import Estimate, Study
from mdsdi.reporting.verdicts import PAPER_SEEDS, Judgement, judge
from mdsdi.spec.backbone_config import PAPER_WEIGHTS, ConvNet, ResNet
from mdsdi.spec.config import Augmentation, Training
from mdsdi.spec.data_config import Data

ARM_RESNET_BATCH_SIZE = 8
PAPER_STEPS = 5000


def departures(study: Study, runs: list[ScoredRun]) -> list[str]:
    """The ways in which these runs are not the paper's. Empty if they are."""
    found = [reason for run in runs for reason in _run_departures(study, run)]
    if len({run.seed for run in runs}) < PAPER_SEEDS:
        found.append("seeds")
    if study.rule != "validation" or any(run.result.spec.leave_one_out for run in runs):
        found.append("selection")
    return list(dict.fromkeys(found))


def is_comparable(study: Study, runs: list[ScoredRun]) -> bool:
    """Whether these runs may be set against a published figure. Fewer seeds only widen the interval."""
    return departures(study, runs) in ([], ["seeds"])


def _run_departures(study: Study, run: ScoredRun) -> list[str]:
    spec = run.result.spec
    info = study.results[run.result.spec.dataset].info
    backbone = spec.backbone
    digits = info.digit_shape is not None
    paper = ConvNet() if digits else ResNet()
    network = ("convnet", ConvNet.width) if digits else (ResNet.arch, None)
    batch_size = ARM_RESNET_BATCH_SIZE if spec.method == "arm" and not digits else paper.batch_size
    same = {
        "budget": backbone.steps == paper.steps and (run.draw > 0 or backbone.batch_size == batch_size),
        "augmentation": spec.augmentation == Augmentation(),
        "network": backbone.kind in ("convnet", "resnet")
        and (backbone.arch, backbone.width) == network
        and backbone.image_size == paper.image_size,
        "data": info.as_published and spec.validation_fraction == Data.validation_fraction,
        "saw the test images": not run.is_adapted,
        "sources": not spec.also_held_out,
        "weights": digits or backbone.weights in (PAPER_WEIGHTS, "timm/resnet50.tv_in1k"),
        "training": spec.training == Training(precision=spec.training.precision) and spec.wrapped_name == spec.method,
    }
    return [name for name, is_same in same.items() if not is_same]


def judgement(study: Study, measured: Estimate, published: Published, span: float = math.inf) -> Judgement:
    """As `verdicts.judge`, for runs that are the paper's. Any others get the reason, and no interval."""
    if measured.problem:
        return Judgement(measured.problem)
    if not is_comparable(study, measured.runs):
        return Judgement(f"not comparable: {', '.join(departures(study, measured.runs))}")
    return judge(measured.values, published, span)


def verdict(study: Study, measured: Estimate, published: Published, span: float = math.inf) -> str:
    """The judgement in words, which say so if it rests on fewer seeds than the paper's."""
    found = judgement(study, measured, published, span)
    seeds = len(measured.values)
    if found.interval and seeds < PAPER_SEEDS:
        return f"{found.verdict} ({seeds} of {PAPER_SEEDS} seeds)"
    return found.verdict
