"""The slower candidates of a comparison, in the order in which its minutes are spent on them."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from mdsdi.comparison.backbones import with_encoder
from mdsdi.comparison.candidates import Candidate, Encoder
from mdsdi.models.embedding import bf16_is_quicker
from mdsdi.spec.backbone_config import DINOV2_SMALL, MOST_VIEWS, Tuned
from mdsdi.spec.config import Config, Report
from mdsdi.spec.runs import FINAL_NORMS, BackboneSpec

READ_BLOCKS = 2
IMAGES_A_STEP = 32
CLOSER_CROP = 0.3
LONGER = {"image_size": 224, "steps": 200}
CONVNET = {
    "arch": "resnet18",
    "weights": "timm/resnet18.a1_in1k",
    "image_size": 96,
    "blocks": None,
    "batch_norm": True,
    "lr": 1e-3,
    "steps": 100,
    "views": 2,
}
FOR_A_GPU = {"arch": "facebook/dinov2-base", "image_size": 224, "steps": 300}


class Entry(NamedTuple):
    """With `config`, the candidate is a probe on frozen features, or else a tuned run of ERM."""

    candidate: Candidate
    config: Config

    @property
    def is_frozen(self) -> bool:
        return self.candidate.method == "probe"


def frozen_entries(config: Config, first: BackboneSpec, device: torch.device) -> list[Entry]:
    """Views of the first backbone alone. Those of the second doubled the time, and added nothing."""
    if first.views > 1:
        return []
    encoder = Encoder(
        first.arch, MOST_VIEWS, first.blocks or (READ_BLOCKS if first.model_type in FINAL_NORMS else None)
    )
    if bf16_is_quicker(device):
        config = replace(config, frozen=replace(config.frozen, embedding="bf16"))
    return [Entry(Candidate("probe", *encoder), with_encoder(config, encoder))]


def tuned_entries(config: Config, first: BackboneSpec, sources: int, device: torch.device) -> list[Entry]:
    """They tune the first backbone, unless the section `tuned` names another. Only ours bring further networks."""
    section = config.tuned
    if (section.arch, section.weights) == (Tuned.arch, None):
        size = min(section.image_size or first.image_size, first.image_size)
        section = replace(section, arch=first.arch, weights=config.frozen.weights, image_size=size)
    if section.batch_size == Tuned.batch_size:
        section = replace(section, batch_size=min(section.batch_size, -(-IMAGES_A_STEP // sources)))
    own_datasets = {name: replace(entry, backbone="tuned") for name, entry in config.own_datasets.items()}
    plain = replace(
        config,
        grid=replace(config.grid, photo_backbone="tuned"),
        own_datasets=own_datasets,
        training=replace(config.training, average_from=None, head_steps=0),
        report=Report(),
    )

    def entry(name: str, changes: dict[str, Any], turn: bool = config.augmentation.turn) -> Entry:
        tuned = replace(section, **changes)
        changed = replace(plain, tuned=tuned, augmentation=replace(config.augmentation, turn=turn))
        return Entry(Candidate(name, tuned.arch), changed)

    entries = [entry("tuned", {})]
    if config.augmentation.flip and not config.augmentation.turn:
        entries.append(entry("tuned_turned", {"crop": min(section.crop, CLOSER_CROP)}, turn=True))
    if section.arch == DINOV2_SMALL:
        entries += [entry("tuned_convnet", CONVNET), entry("tuned_longer", LONGER)]
        if device.type != "cpu":
            entries.append(entry("tuned_large", FOR_A_GPU))
    return entries
