"""The backbones of a comparison: each with its settings, its features and its linear heads."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mdsdi.comparison.candidates import Encoder
from mdsdi.comparison.runs import Workspace
from mdsdi.data.stored import StoredDataset
from mdsdi.errors import UserError, warn
from mdsdi.planning.planner import Planner
from mdsdi.spec.backbone_config import DINOV2_SMALL, SIGLIP_BASE
from mdsdi.spec.config import Config
from mdsdi.spec.method_names import LINEAR_HEADS
from mdsdi.spec.runs import RunSpec
from mdsdi.training import features, hardware
from mdsdi.training.encoding import Speed
from mdsdi.util.progress import duration

DEFAULT_BACKBONES = (DINOV2_SMALL, SIGLIP_BASE)
# Timing the encoder first costs seconds, which only this many images repay.
MANY_IMAGES = 2000


@dataclass(frozen=True)
class Embedded:
    """`heads` has the specification of each linear head that this backbone can carry."""

    config: Config
    heads: dict[str, RunSpec]
    features: np.ndarray
    speed: Speed


def pinned(arch: str) -> str:
    """A default backbone at the revision that we measured, so that its bare name finds the same features."""
    return next((default for default in DEFAULT_BACKBONES if default.partition("@")[0] == arch), arch)


def with_encoder(config: Config, encoder: Encoder) -> Config:
    """A variant that names its own backbone or views keeps them."""
    if encoder == (config.frozen.arch, config.frozen.views, config.frozen.blocks):
        return config
    variants = {}
    for name, variant in config.variants.items():
        has_its_own = set(Encoder._fields) & set(variant.fixed.get("frozen", ()))
        variants[name] = variant if has_its_own else replace(variant, config=with_encoder(variant.config, encoder))
    return replace(config, frozen=replace(config.frozen, **encoder._asdict()), variants=variants)


def head_specs(config: Config, dataset: str) -> dict[str, RunSpec]:
    ours = replace(config, own_methods={}, variants={})  # a user's own method may bear a head's name
    specs: dict[str, RunSpec] = {}
    for name in LINEAR_HEADS:
        if name in config.own_methods:
            ours = replace(ours, method_values=ours.method_values | {name: {}})
        planner = Planner(ours, name)
        if not planner.settings_class.needs_text or specs["probe"].backbone.reads_text:
            specs[name] = planner.spec(dataset, None, 0)
    return specs


def embed_all(
    workspace: Workspace,
    dataset: StoredDataset,
    encoders: Sequence[Encoder],
    required: bool = True,
    config: Config | None = None,
) -> dict[Encoder, Embedded]:
    """Unless they are `required`, any that cannot be had is left out with a warning."""
    found: dict[Encoder, Embedded] = {}
    for encoder in encoders:
        try:
            found[encoder] = _embedded(workspace, dataset, with_encoder(config or workspace.config, encoder))
        except UserError as error:
            if required:
                raise
            warn(f"{encoder} is left out. {error}")
    return found


def _embedded(workspace: Workspace, dataset: StoredDataset, config: Config) -> Embedded:
    heads = head_specs(config, workspace.dataset)
    backbone = heads["probe"].backbone
    device = hardware.device_for(config.compute)
    threads = config.compute.embedding_threads
    if missing := features.missing_images(workspace.store, dataset, backbone):
        notice = f"Embedding {missing:,} images with {Encoder.of(backbone)}."
        if missing >= MANY_IMAGES:
            seconds = (
                missing * features.encoder_speed(workspace.store, dataset, backbone, device, threads).seconds_an_image
            )
            notice += f" Expect about {duration(seconds)}. {backbone.traits.quicker_way}"
        print(notice, file=sys.stderr)
    rows = features.ensure_features(workspace.store, dataset, backbone, device, threads=threads)
    return Embedded(config, heads, rows, features.encoder_speed(workspace.store, dataset, backbone, device, threads))
