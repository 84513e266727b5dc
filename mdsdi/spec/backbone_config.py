"""The sections of params.yaml that describe a backbone and its budget."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from mdsdi.settings import Count, Fraction, NonNegative, Positive
from mdsdi.util.errors import UserError, nearest

BackboneSection = Literal["resnet", "convnet", "small_convnet"]
PAPER_WEIGHTS = "IMAGENET1K_V1"
RESNETS = (
    "resnet18 resnet34 resnet50 resnet101 resnet152 resnext50_32x4d resnext101_32x8d resnext101_64x4d "
    "wide_resnet50_2 wide_resnet101_2"
).split()
TIMM_PREFIX = "timm:"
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
