"""The model that a comparison hands over, trained on all sites, with what it needs at a new one."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mdsdi.comparison.candidates import Candidate
from mdsdi.comparison.runs import result_of
from mdsdi.comparison.trials import Trialling
from mdsdi.data.stored import as_units
from mdsdi.data.transforms import photo_preprocessing
from mdsdi.evaluation.calibration import calibrate, calibration_text
from mdsdi.evaluation.linear_model import linear_weights
from mdsdi.evaluation.model_folder import CALIBRATION_FILE, STATISTICS_FILE, tied
from mdsdi.evaluation.saved_model import ModelCard, write_model
from mdsdi.sites.study import study_sources
from mdsdi.spec.records import write_record
from mdsdi.spec.runs import ENCODER_FILE, METHOD_FILE, MODEL_FILE, RESULT_FILE, RunResult
from mdsdi.training import hardware
from mdsdi.training.features import stored_encoder
from mdsdi.util.errors import UserError
from mdsdi.util.outputs import Content

MODEL_FOLDER = "model"
MODEL_FILES = (MODEL_FILE, ENCODER_FILE, METHOD_FILE, CALIBRATION_FILE, STATISTICS_FILE, RESULT_FILE)


class Delivery(NamedTuple):
    """The model's files by name, and what the report says of it."""

    files: dict[str, Content]
    remarks: list[str]
    extras: dict[str, Any]


def deliver(trials: Trialling, shipped: Candidate, held_out_logits: np.ndarray, scratch: Path) -> Delivery:
    """Some of the files lie in `scratch`."""
    if shipped in trials.planners:
        folder, result = _trained(trials, shipped)
    else:
        folder = scratch
        result = _solved(trials, shipped, scratch)
    files: dict[str, Content] = {name: folder / name for name in MODEL_FILES if (folder / name).exists()}
    if not result.spec.backbone.traits.on_pixels:
        files[ENCODER_FILE] = stored_encoder(trials.bench.store, result.spec.backbone)
    folds = trials.folds
    probe = trials.searches.get(Candidate("probe", shipped.backbone))
    if probe is None:
        calibration = calibrate(held_out_logits, folds.labels, "held-out sites")
        return Delivery(tied(files | {CALIBRATION_FILE: calibration_text(calibration)}), [], {})
    search = None if shipped in trials.planners else trials.searches[shipped]
    heads = None
    if search:
        by_fold = search.calibrating_heads()
        held_out_logits = search.held_out_logits(by_fold)
        if trials.held_out.kind == "sites":
            heads = {site: by_fold[fold] for site, fold in enumerate(folds.fold_of_site)}
    info = trials.bench.info
    study = study_sources(
        probe.features,
        folds.labels,
        trials.dataset.domains,
        info.classes,
        list(info.domains.values()),
        held_out_logits,
        search.head() if search else None,
        heads,
        as_units(folds.groups),
    )
    return Delivery(tied({**files, **study.files()}), study.sentences, study.as_json())


def _trained(trials: Trialling, method: Candidate) -> tuple[Path, RunResult]:
    job = trials.job(method, [], trials.seeds[0])
    trials.bench.train([job])
    result = result_of(job)
    if result.status == "diverged":
        raise UserError(f"{job.label}: {result.summary}")
    return job.slot.folder, result


def _solved(trials: Trialling, head: Candidate, folder: Path) -> RunResult:
    """On every image, for it has no checkpoint to choose."""
    search = trials.searches[head]
    info = trials.bench.info
    spec = replace(trials.backbones[head.backbone].heads[head.method], validation_fraction=0.0)
    if search.strengths:
        spec = replace(spec, settings=spec.settings | {"strength": search.strength()})
    preprocessing = photo_preprocessing(spec.backbone, info.intensity)
    trained_on = trials.dataset.marks_text(np.arange(len(search.features)))
    card = ModelCard(spec, info.classes, list(info.domains), preprocessing, search.features.shape[1], trained_on)
    write_model(folder / MODEL_FILE, card, linear_weights(search.head()))
    environment = hardware.environment(hardware.device_for(trials.bench.config.compute))
    result = RunResult(spec.key(info.fingerprint), spec, "finished", card.classes, card.sources, [], {}, environment)
    write_record(folder / RESULT_FILE, "run", result)
    return result
