"""The sections of params.yaml that describe a backbone and its budget."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from mdsdi.settings import Count, Fraction, NonNegative, Positive, added
from mdsdi.spec.normalisation import IMAGENET_MEAN as IMAGENET_MEAN
from mdsdi.spec.normalisation import IMAGENET_STD as IMAGENET_STD
from mdsdi.spec.paths import user_path
from mdsdi.util.errors import UserError, nearest

BackboneSection = Literal["resnet", "convnet", "small_convnet", "frozen"]
PAPER_WEIGHTS = "IMAGENET1K_V1"
RESNETS = (
    "resnet18 resnet34 resnet50 resnet101 resnet152 resnext50_32x4d resnext101_32x8d resnext101_64x4d "
    "wide_resnet50_2 wide_resnet101_2"
).split()
TIMM_PREFIX = "timm:"
DINOV2_SMALL = "facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056"
SIGLIP_BASE = "google/siglip-base-patch16-224@7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed"
Embedding = Literal["float32", "bf16"]
Side = Annotated[int, Field(ge=4, le=2048)]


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
    lr: Positive = 3e-3
    batch_size: Count = 32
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
    image_size: Side | None = 224
    weight_decay: NonNegative = 0.0
    dropout: Fraction = 0.0
    validate_every: Count | None = None

    def __post_init__(self) -> None:
        _check_arch(self.arch, "resnet")
        if not self.weights:
            raise UserError(f"resnet.weights is empty. Write {PAPER_WEIGHTS}, or `none` for a random start.")


@dataclass(frozen=True)
class Frozen:
    """Small networks on the features of a pretrained model that does not train. None takes the model's own."""

    lr: Positive = 1e-3
    batch_size: Count = 32
    steps: Count = 200
    arch: str = DINOV2_SMALL
    weights: str | None = None
    image_size: Side | None = None
    adapter_width: Count = 64
    weight_decay: NonNegative = 0.0
    dropout: Fraction = 0.0
    validate_every: Count | None = None
    embedding: Embedding = added("float32")

    def __post_init__(self) -> None:
        _check_arch(self.arch, "frozen")


def is_transformers(arch: str) -> bool:
    """Whether it names a Hub id or a folder."""
    return not arch.startswith(TIMM_PREFIX) and (
        "/" in arch or (arch not in RESNETS and user_path(arch or "?").is_dir())
    )


def _check_arch(arch: str, section: str) -> None:
    if not (arch in RESNETS or arch.startswith(TIMM_PREFIX) or is_transformers(arch)):
        choices = [*RESNETS, TIMM_PREFIX + "NAME", "OWNER/HUB_MODEL"]
        raise UserError(f"{section}.arch is '{arch}'. {nearest(arch, choices)}")
