"""The specification of one run, from a method's name and the configuration."""

from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any

from mdsdi.deprecated import implied_declarations
from mdsdi.methods import lookup
from mdsdi.planning.pretrained import completed
from mdsdi.planning.weights import weights_digest
from mdsdi.planning.wrapping import swad_interval, wrapped
from mdsdi.search import Space, backbone_space, sample
from mdsdi.settings import MethodSettings, added_at_default, declared, fields_by_key, parse
from mdsdi.spec import method_names
from mdsdi.spec.backbone_config import TIMM_PREFIX
from mdsdi.spec.catalogue import CATALOGUE
from mdsdi.spec.config import Augmentation, Compute, Config
from mdsdi.spec.identity import training_code
from mdsdi.spec.own_code import helpers_digest
from mdsdi.spec.runs import BackboneSpec, RunSpec
from mdsdi.spec.wrappers import WRAPPERS
from mdsdi.util.errors import UserError, nearest, require_library

VALIDATE_EVERY = {"convnet": 100, "resnet": 300, "frozen": 20, "domain_net": 1000}


def backbone_section(config: Config, dataset: str) -> str:
    """The section of params.yaml that a dataset trains with."""
    if dataset in config.own_datasets and config.own_datasets[dataset].backbone != "resnet":
        return config.own_datasets[dataset].backbone
    return config.grid.digit_backbone if _is_digits(dataset) else config.grid.photo_backbone


def _is_digits(dataset: str) -> bool:
    return dataset in CATALOGUE and CATALOGUE[dataset].digits


class Planner:
    """Makes the specs of one method or variant, from only the values that its runs use."""

    def __init__(self, config: Config, name: str) -> None:
        inner, outer = config.unwrap(name, f"Unknown method '{name}'.")
        variant = config.variants.get(inner)
        self.config = variant.config if variant else config
        self.method, its_wrappers = self.config.unwrap(variant.method, "") if variant else (inner, [])
        self.wrappers = its_wrappers + outer
        self.fixed = variant.fixed if variant else {}
        self.file = config.method_file(self.method)
        self.settings_class = lookup.settings_class(self.method, self.file)
        shown = variant.display_name if variant else self.settings_class.display_name
        if (variant or self.file) and method_names.label(name) != name:  # it must not pass for ours of that name
            shown = shown or inner
        self.display_name = shown and " + ".join([shown, *(WRAPPERS[wrapper] for wrapper in outer)])
        self.module = method_names.module_name(self.method)
        self.values = self.config.method_values[self.module] | method_names.preset(self.method)
        self.helpers = helpers_digest(self.file)
        self._code = cache(partial(training_code, self.method, self.file))

    def declared(self, mark: str) -> dict[str, Any]:
        """The method's keys that carry a declaration of `mdsdi.settings`."""
        fields = fields_by_key(self.settings_class) if self.file else {}
        implied = {key: implied_declarations(key) for key, field in fields.items() if not field.metadata}
        by_name = {key: marks[mark] for key, marks in implied.items() if mark in marks}
        return by_name | declared(self.settings_class, mark)

    def spec(self, dataset: str, test_env: str | None, seed: int, draw: int = 0) -> RunSpec:
        """One run. Draw 0 is params.yaml, and any other a draw of the random search."""
        config = self.config
        section = backbone_section(config, dataset)
        kind = "convnet" if section == "small_convnet" else section
        network, values = asdict(getattr(config, section)), dict(self.values)
        if draw:
            space = backbone_space(kind, dataset)
            own_space = dict.fromkeys(self.declared("learning_rate"), space["lr"]) | dict(self.settings_class.search)
            network |= sample(self._left_free(section, space), dataset, seed, draw)
            values |= sample(self._left_free(self.module, own_space), dataset, seed, draw)
        settings = parse(self.settings_class, values, self.method)
        replacements = {key: to for key, to in self.declared(f"replaces_{section}").items() if values[key] is not None}
        for key, replaced in replacements.items():
            if replaced not in network:
                raise UserError(f"{self.method}.{key} replaces no key of `{section}`. {nearest(replaced, network)}")
            network[replaced] = values[key]
        for key, scaled in self.declared(f"scales_{section}").items():
            network[scaled] *= values[key]
        if "swad" in self.wrappers:
            network["validate_every"] = network["validate_every"] or swad_interval(network["steps"], dataset)
        backbone = _backbone(network, kind, dataset)
        self._check(settings, backbone, section)
        left_out = settings.unused() | added_at_default(settings)
        for mark in ("replaces_resnet", "replaces_small_convnet", "scales_small_convnet"):
            left_out |= set(self.declared(mark))
        spec = RunSpec(
            dataset=dataset,
            test_env=test_env,
            method=self.method,
            seed=seed,
            settings={key: value for key, value in values.items() if key not in left_out},
            backbone=backbone,
            training=config.training,
            validation_fraction=config.data.validation_fraction,
            oracle=(config.report.selection == "oracle" or config.report.trace_held_out) and test_env is not None,
            code=self._code(backbone.family),
            helpers=self.helpers,
            augmentation=Augmentation() if kind == "frozen" or _is_digits(dataset) else config.augmentation,
            leave_one_out=config.report.selection == "leave_one_out",
        )
        spec = wrapped(spec, self.wrappers, config, replacements.values())
        check_run(config.compute, settings, spec)
        return spec

    def _left_free(self, section: str, space: Space) -> Space:
        return {key: distribution for key, distribution in space.items() if key not in self.fixed.get(section, ())}

    def _check(self, settings: MethodSettings, backbone: BackboneSpec, section: str) -> None:
        if settings.needs_pixels and backbone.kind == "frozen":
            raise UserError(f"{self.method} needs pixels, so it cannot train on frozen features. Use another method.")
        if backbone.batch_size < settings.min_batch_size:
            raise UserError(
                f"{section}.batch_size is {backbone.batch_size}, and {self.method} needs at least "
                f"{settings.min_batch_size} images from each source. Raise it."
            )
        for key in ("average_from", "head_steps"):
            start = getattr(self.config.training, key)
            if start is not None and start >= backbone.steps:
                raise UserError(f"training.{key} is {start}. It must be below {section}.steps, {backbone.steps}.")


def check_compute(compute: Compute, settings: MethodSettings, backbone: BackboneSpec) -> None:
    """Refuse a way of running that this method and backbone cannot take."""
    if settings.second_order() and (compute.processes > 1 or compute.compile):
        raise UserError(
            "Second-order gradients, as of IGA or mdsdi.meta_rule: paper, work neither on several processes nor "
            "compiled. Set compute.processes: 1 and compute.compile: false."
        )
    if backbone.arch.startswith(TIMM_PREFIX):
        require_library("timm", f"The backbone {backbone.arch}")


def check_run(compute: Compute, settings: MethodSettings, spec: RunSpec) -> None:
    """Refuse a way of running that any part of this run cannot take."""
    check_compute(compute, settings, spec.backbone)
    if spec.mixstyle and compute.processes > 1:
        raise UserError("MixStyle mixes rows inside the backbone, which processes divide. Set compute.processes: 1.")
    if compute.device == "mps" and (compute.processes > 1 or spec.training.precision == "float64"):
        raise UserError("Apple's mps is one device, with no float64. Use compute.processes: 1 and float32 or bf16.")
    if compute.live == "tensorboard":
        require_library("tensorboard", "compute.live: tensorboard")


def _backbone(network: dict[str, Any], kind: str, dataset: str) -> BackboneSpec:
    interval = network["validate_every"] or VALIDATE_EVERY.get(
        kind if kind == "frozen" else dataset, VALIDATE_EVERY[kind]
    )
    if kind != "convnet":
        network = completed(network, kind)
    backbone = BackboneSpec(**{"arch": "convnet", **network, "validate_every": interval})
    return replace(backbone, weights_sha256=weights_digest(backbone.weights, f"{kind}.weights"))
