"""The sections `data` and `own_datasets` of params.yaml."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from mdsdi.settings import Positive
from mdsdi.spec.backbone_config import BackboneSection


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
    backbone: BackboneSection = "resnet"
    image_column: str | None = None
    domain_column: str = "domain"
    label_column: str = "label"
    group_column: str | None = None
    revision: str | None = None
