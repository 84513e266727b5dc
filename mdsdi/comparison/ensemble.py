"""One model from the members of an ensemble, each as it is when trained on all sites."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from mdsdi.comparison.candidates import Candidate
from mdsdi.comparison.runs import result_of, spread_of
from mdsdi.comparison.trials import CandidateScorer
from mdsdi.data.splits import split_sources
from mdsdi.data.transforms import photo_preprocessing
from mdsdi.errors import UserError
from mdsdi.methods.shared.average import Average
from mdsdi.methods.shared.linear import LinearHead, logit_spread
from mdsdi.models.average import Member
from mdsdi.models.backbone import Execution
from mdsdi.models.embedding import bf16_is_quicker
from mdsdi.models.factory import frozen_encoder
from mdsdi.spec.config import Training
from mdsdi.spec.runs import AVERAGE, MODEL_FILE, RunSpec
from mdsdi.training import features, hardware
from mdsdi.training.last_layer import typical_length
from mdsdi.training.saved_model import ModelCard, build_method, linear_weights, read_model
from mdsdi.training.scoring import SMALLEST_BATCH
from mdsdi.util.progress import track
from mdsdi.util.seeds import stream

MOST_STUDIED_IMAGES = 300


class Joined(NamedTuple):
    """`features` enter `head`, and are those of `rows`: images that no tuned member trained on."""

    card: ModelCard
    model: Average
    head: LinearHead
    rows: np.ndarray
    features: np.ndarray


def join(scorer: CandidateScorer, members: tuple[Candidate, ...]) -> Joined:
    card, model, head = assembled(scorer, members)
    rows = _unseen_rows(scorer, members)
    parts: list[np.ndarray] = []
    for member, network in zip(members, model.members, strict=True):
        assert isinstance(network, Member)
        if member in scorer.tuned:
            part = _features(scorer, card, network, rows)
            length = typical_length(part)
            network.length.fill_(length)
            start = sum(earlier.shape[1] for earlier in parts)
            head.weight[:, start : start + part.shape[1]] *= length
            parts.append(part / length)
        else:
            parts.append(scorer.searches[member].features[rows])
    model.classifier.load_state_dict(_under("classifier.", linear_weights(head)))
    return Joined(card, model, head, rows, np.hstack(parts))


def assembled(
    scorer: CandidateScorer, members: tuple[Candidate, ...], without: Sequence[int] = ()
) -> tuple[ModelCard, Average, LinearHead]:
    """The ensemble as it is without these folds, and its last layer."""
    jobs = {member: scorer.job(member, without, scorer.seeds[0]) for member in members if member in scorer.tuned}
    scorer.workspace.train([job for job in jobs.values() if not job.slot.finished])
    for job in jobs.values():
        if result_of(job).status == "diverged":
            raise UserError(f"{job.label}: {result_of(job).summary}")
    specs = [jobs[m].spec if m in jobs else scorer.backbones[m.encoder].heads[m.method] for m in members]
    card = _card(scorer, specs)
    model = build_method(card, None, Execution(), pretrained=False).eval().requires_grad_(False)
    assert isinstance(model, Average)
    heads = []
    for member, spec, network in zip(members, specs, model.members, strict=True):
        assert isinstance(network, Member)
        if member in jobs:
            weights = read_model(jobs[member].slot.folder / MODEL_FILE)[1]
            network.backbone.load_state_dict(_under("backbone.", weights))
            head = LinearHead(weights["classifier.weight"].numpy(), weights["classifier.bias"].numpy())
            spread = spread_of(jobs[member])
        else:
            network.backbone.load_state_dict(frozen_encoder(spec.backbone).state_dict())
            search = scorer.searches[member]
            head = search.head(frozenset(without))
            spread = logit_spread(head.logits(search.features[scorer.folds.training_rows(without)]))
        heads.append(LinearHead(*(values / (spread * len(members)) for values in head)))
    head = LinearHead(np.hstack([head.weight for head in heads]), np.sum([head.bias for head in heads], 0))
    model.classifier.load_state_dict(_under("classifier.", linear_weights(head)))
    return card, model, head


def seconds_an_image(scorer: CandidateScorer, joined: Joined) -> float:
    """As `mdsdi predict` computes: on the CPU, in float32."""
    spec = joined.card.spec

    def measure() -> float:
        images = torch.zeros(SMALLEST_BATCH // 2, 3, spec.backbone.image_size, spec.backbone.image_size)
        start = time.perf_counter()
        with torch.no_grad():
            joined.model(images)
        return (time.perf_counter() - start) / len(images)

    first = next(iter(scorer.backbones.values())).heads["probe"].backbone
    return features.remembered_seconds(scorer.workspace.store, first, torch.device("cpu"), [spec.identity], measure)


def _under(prefix: str, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}


def _card(scorer: CandidateScorer, specs: list[RunSpec]) -> ModelCard:
    """The model takes pictures at the size of its largest member."""
    info = scorer.workspace.info
    members = tuple(replace(spec.backbone, embedding="float32") for spec in specs)
    largest = replace(max(members, key=lambda member: member.image_size), kind="tuned")
    spec = replace(
        specs[0],
        method="erm",
        settings={},
        backbone=largest,
        training=Training(select_by=specs[0].training.select_by),
        validation_fraction=0.0,
        recipe=AVERAGE,
        members=members,
    )
    trained_on = scorer.dataset.marks_text(np.arange(len(scorer.folds.labels)))
    return ModelCard(
        spec, info.classes, list(info.domains), photo_preprocessing(largest, info.intensity), None, trained_on
    )


def _unseen_rows(scorer: CandidateScorer, members: tuple[Candidate, ...]) -> np.ndarray:
    """A network bends the features of the images that it trains on. The tuned members share one split."""
    for member in members:
        if member in scorer.tuned:
            spec = scorer.job(member, [], scorer.seeds[0]).spec
            rows = np.concatenate(split_sources(scorer.dataset, [], spec.seed, spec.validation_fraction).validation)
            size = max(MOST_STUDIED_IMAGES, 5 * len(scorer.workspace.info.classes))
            return np.sort(stream("studied").permutation(rows)[:size])
    return np.arange(len(scorer.folds.labels))


def _features(scorer: CandidateScorer, card: ModelCard, network: Member, rows: np.ndarray) -> np.ndarray:
    device = hardware.device_for(scorer.workspace.config.compute)
    preprocessing = card.preprocessing
    batches = np.split(rows, range(SMALLEST_BATCH, len(rows), SMALLEST_BATCH))
    found = []
    network.to(device)
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=bf16_is_quicker(device)):
        for batch in track(batches, "Building the ensemble", len(batches)):
            pixels = torch.stack([preprocessing.pixels(scorer.dataset.picture(row)) for row in batch])
            found.append(network(preprocessing.inputs(pixels.to(device), torch.float32)).float().cpu().numpy())
    network.cpu()
    return np.concatenate(found)
