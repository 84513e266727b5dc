"""The three kinds of backbone, and how the protocol differs between them. models/factory.py builds each."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from mdsdi.search import Space, choice

KindName = Literal["convnet", "resnet", "frozen"]
_MILD_REGULARISATION = {"weight_decay": choice(1e-4, 1e-6), "dropout": choice(0.0, 0.1, 0.5)}


@dataclass(frozen=True)
class Kind:
    """A kind that does not train `on_pixels` trains on features, computed once and with no augmentation.

    `mild_space` is what DiWA's members draw besides their rate. `quicker_way` is offered before a long wait.
    """

    pretrained: bool
    on_pixels: bool
    usual_interval: int
    quicker_way: str
    mild_space: Space = field(default_factory=dict)
    interval_by_dataset: Mapping[str, int] = field(default_factory=dict)

    def validation_interval(self, dataset: str) -> int:
        return self.interval_by_dataset.get(dataset, self.usual_interval)


KINDS: dict[str, Kind] = {
    "convnet": Kind(
        pretrained=False,
        on_pixels=True,
        usual_interval=100,
        quicker_way="Quicker and less accurate: fewer steps, or grid.digit_backbone: small_convnet.",
        interval_by_dataset={"domain_net": 1000},
    ),
    "resnet": Kind(
        pretrained=True,
        on_pixels=True,
        usual_interval=300,
        quicker_way=(
            "Frozen features take minutes: `mdsdi compare DATA`, `mdsdi train --frozen`, or grid.photo_backbone: "
            "frozen."
        ),
        mild_space=_MILD_REGULARISATION,
        interval_by_dataset={"domain_net": 1000},
    ),
    "frozen": Kind(
        pretrained=True,
        on_pixels=False,
        usual_interval=20,
        quicker_way="Quicker: `compare --quick`, or on a CPU with bf16, -S frozen.embedding=bf16.",
        mild_space=_MILD_REGULARISATION,
    ),
}
KIND_OF_SECTION: dict[str, KindName] = {
    "convnet": "convnet",
    "small_convnet": "convnet",
    "resnet": "resnet",
    "frozen": "frozen",
}
