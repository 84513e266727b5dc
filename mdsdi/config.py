"""The sections of params.yaml, other than the methods' own."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from mdsdi.data.catalogue import CATALOGUE
from mdsdi.errors import UserError, nearest
from mdsdi.methods import lookup
from mdsdi.project import user_path
from mdsdi.settings import Count, Fraction, Natural, NonNegative, Positive, as_mapping, parse, to_values

PARAMS_VERSION = 1
PAPER_WEIGHTS = "IMAGENET1K_V1"
RESNETS = (
    "resnet18 resnet34 resnet50 resnet101 resnet152 resnext50_32x4d resnext101_32x8d resnext101_64x4d "
    "wide_resnet50_2 wide_resnet101_2"
).split()
TIMM_PREFIX = "timm:"
Side = Annotated[int, Field(ge=4, le=2048)]
Selection = Literal["validation", "last", "oracle"]
Spread = Literal["standard_error", "sample_sd", "domainbed"]


@dataclass(frozen=True)
class Grid:
    profile: str = "custom"
    datasets: list[str] = field(default_factory=list)
    test_envs: list[str] = field(default_factory=list)
    methods: list[str] = field(default_factory=list)
    ablation_envs: list[str] = field(default_factory=list)
    ablations: list[str] = field(default_factory=list)
    seeds: list[Natural] = field(default_factory=lambda: [0, 1, 2])
    draws: Count = 1
    digits: Literal["auto", "sample", "full"] = "auto"
    digit_backbone: Literal["convnet", "small_convnet"] = "convnet"


@dataclass(frozen=True)
class Data:
    root: str | None = None
    validation_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2
    skip_unreadable: bool = False
    max_megapixels: Positive = 250.0
    max_unpacked_gb: Positive = 500.0


@dataclass(frozen=True)
class OwnDataset:
    source: str
    backbone: Literal["resnet", "convnet", "small_convnet"] = "resnet"
    image_column: str | None = None
    domain_column: str = "domain"
    label_column: str = "label"
    group_column: str | None = None
    revision: str | None = None


@dataclass(frozen=True)
class ConvNet:
    lr: Positive = 1e-3
    batch_size: Count = 64
    steps: Count = 5000
    width: Count = 64
    image_size: Side = 28
    weight_decay: NonNegative = 0.0
    validate_every: Count | None = None


@dataclass(frozen=True)
class SmallConvNet(ConvNet):
    lr: Positive = 1e-2
    batch_size: Count = 16
    steps: Count = 200
    width: Count = 8
    image_size: Side = 14


@dataclass(frozen=True)
class ResNet:
    lr: Positive = 5e-5
    batch_size: Count = 32
    steps: Count = 5000
    arch: str = "resnet50"
    weights: str | None = PAPER_WEIGHTS
    image_size: Side = 224
    weight_decay: NonNegative = 0.0
    dropout: Fraction = 0.0
    validate_every: Count | None = None

    def __post_init__(self) -> None:
        if self.arch not in RESNETS and not self.arch.startswith(TIMM_PREFIX):
            raise UserError(f"resnet.arch is '{self.arch}'. {nearest(self.arch, [*RESNETS, TIMM_PREFIX + 'NAME'])}")
        if not self.weights:
            raise UserError(f"resnet.weights is empty. Write {PAPER_WEIGHTS}, or `none` for a random start.")


@dataclass(frozen=True)
class Training:
    precision: Literal["float32", "tf32", "bf16", "float64"] = "float32"
    average_from: Natural | None = None
    head_steps: Natural = 0


@dataclass(frozen=True)
class Report:
    selection: Selection = "validation"
    spread: Spread = "standard_error"


@dataclass(frozen=True)
class Compute:
    """How runs are carried out. None of it is part of a run's identity."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    jobs: Count | None = None
    runs_per_gpu: Count = 1
    processes: Count = 1
    threads: Count = 1
    loader_threads: Natural | None = None
    compile: bool = False
    save_memory: bool = False
    validation_cache_gb: NonNegative = 4.0
    checkpoint_seconds: NonNegative = 300.0


@dataclass(frozen=True)
class Slurm:
    partition: str | None = None
    account: str | None = None
    minutes: Count = 720
    nodes: Count = 1
    gpus_per_node: Natural = 1
    cpus_per_node: Count = 8
    memory_gb: Count | None = None
    max_array_size: Count | None = None
    options: dict[str, str | int | bool] = field(default_factory=dict)


SECTIONS: dict[str, type] = {
    "grid": Grid,
    "data": Data,
    "convnet": ConvNet,
    "small_convnet": SmallConvNet,
    "resnet": ResNet,
    "training": Training,
    "report": Report,
    "compute": Compute,
    "slurm": Slurm,
}
OTHER_KEYS = ("version", "own_datasets", "own_methods", "variants")
VARIANT_SECTIONS = ("convnet", "small_convnet", "resnet", "training")


@dataclass(frozen=True)
class Variant:
    """A method with some values changed, under a name of its own."""

    method: str
    config: "Config"


@dataclass(frozen=True)
class Config:
    grid: Grid
    data: Data
    convnet: ConvNet
    small_convnet: SmallConvNet
    resnet: ResNet
    training: Training
    report: Report
    compute: Compute
    slurm: Slurm
    own_datasets: dict[str, OwnDataset]
    own_methods: dict[str, str]
    method_values: dict[str, dict[str, Any]]
    variants: dict[str, Variant]

    @property
    def method_names(self) -> list[str]:
        return [*lookup.BUILT_IN, *self.own_methods, *self.variants]

    @property
    def dataset_names(self) -> list[str]:
        return [*CATALOGUE, *self.own_datasets]

    def method_file(self, method: str) -> Path | None:
        """Where one of the user's own methods is written."""
        return user_path(self.own_methods[method]) if method in self.own_methods else None


def merged(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`values` with `changes` laid over them, section by section."""
    result = dict(values)
    for key, change in changes.items():
        both_sections = isinstance(change, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], change) if both_sections else change
    return result


def parse_config(values: Mapping[str, Any]) -> Config:
    """Check all of params.yaml, used by the grid or not."""
    if str(values.get("version", PARAMS_VERSION)) != str(PARAMS_VERSION):
        raise UserError(f"version is {values['version']!r}, and this mdsdi reads {PARAMS_VERSION}. Upgrade mdsdi.")
    if as_mapping(values.get("training"), "training").get("precision") in ("fp16", "float16"):
        raise UserError("training.precision cannot be fp16: one loss scaler cannot serve several optimizers. Use bf16.")
    reserved = [*SECTIONS, *OTHER_KEYS, *lookup.BUILT_IN]
    own_methods = _named(values, "own_methods", reserved)
    files = {name: _method_file(name, path) for name, path in own_methods.items()}
    method_sections = [*lookup.MODULES, *own_methods]
    known = [*SECTIONS, *OTHER_KEYS, *method_sections]
    for key in values:
        if key not in known:
            raise UserError(f"Unknown key {key}. {nearest(key, known)}")
    sections: dict[str, Any] = {name: parse(cls, values.get(name), name) for name, cls in SECTIONS.items()}
    return Config(
        **sections,
        own_datasets={
            name: parse(OwnDataset, {"source": entry} if isinstance(entry, str) else entry, f"own_datasets.{name}")
            for name, entry in _named(values, "own_datasets", [*CATALOGUE, "profile", "all"]).items()
        },
        own_methods=own_methods,
        method_values={name: _method_values(name, files.get(name), values.get(name)) for name in method_sections},
        variants={
            name: _variant(name, entry, values, [*lookup.BUILT_IN, *own_methods])
            for name, entry in _named(values, "variants", [*reserved, *own_methods]).items()
        },
    )


def _method_values(name: str, file: Path | None, section: object) -> dict[str, Any]:
    cls = lookup.settings_class(name, file)
    hidden = [field.name for field in fields(cls) if field.metadata.get("hidden")]
    return to_values(parse(cls, section, name, hidden))


def _named(values: Mapping[str, Any], section: str, reserved: list[str]) -> dict[str, Any]:
    """A section whose keys are names that the user chose."""
    entries = as_mapping(values.get(section), section)
    for name in entries:
        if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
            raise UserError(f"{section}.{name}: start a name with a letter, and use only letters, digits and _.")
        if name in reserved:
            raise UserError(f"{section}.{name}: that name is taken. Choose another, such as my_{name}.")
    return entries


def _method_file(name: str, path: object) -> Path:
    if not isinstance(path, str) or not user_path(path).is_file():
        raise UserError(f"own_methods.{name} is {path!r}, which is no file. Give the path of a Python file.")
    return user_path(path)


def _variant(name: str, entry: object, values: Mapping[str, Any], methods: list[str]) -> Variant:
    changes = as_mapping(entry, f"variants.{name}")
    method = changes.pop("method", None)
    if method not in methods:
        raise UserError(f"variants.{name}.method is {method!r}. {nearest(method, methods)}")
    allowed = [lookup.module_name(method), *VARIANT_SECTIONS]
    for key in changes:
        if key not in allowed:
            raise UserError(f"Unknown key variants.{name}.{key}. {nearest(key, allowed)}")
    try:
        return Variant(method, parse_config(merged(values, {**changes, "variants": None})))
    except UserError as error:
        raise UserError(f"In variants.{name}: {error}") from None
