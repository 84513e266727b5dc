"""A model of the work in a run, for estimates. It imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass

from mdsdi.spec import method_names
from mdsdi.spec.runs import BackboneSpec, RunSpec

# torchvision's figures: billions of multiply-adds at 224 pixels, and millions of weights without the last layer.
RESNET_SIZES = {
    "resnet18": (1.81, 11.2),
    "resnet34": (3.66, 21.3),
    "resnet50": (4.09, 23.5),
    "resnet101": (7.80, 42.5),
    "resnet152": (11.51, 58.1),
}
# Forward-backward passes through a backbone in one step, where that is not 1.
PASSES = {"mldg": 2, "sagnet": 2, "dann": 2 / 3, "cdann": 2 / 3, "erm_two_backbones": 2}
PASSES |= {"di": 1, "ds": 1, "di_meta": 3, "ds_meta": 3, "dsdi_no_meta": 2, "dsdi_meta": 6}
PASSES |= {"iga": 3, "transfer": 7 / 3, "adrmx": 10 / 9, "miro": 4 / 3}
# These store a second backbone, but predict with one.
SPARE_BACKBONE = {"adrmx", "erm_plus_plus", "miro"}
MDSDI_PASSES = 13 / 3
MDSDI_FORMS = {*method_names.ABLATIONS, "mdsdi_domainbed"}
FROZEN_FEATURES = 384
ARM_CONTEXT_PER_PIXEL = 25 * 64 * 66
# Normalisation and activations cost about this many multiply-adds for each value that a ConvNet layer puts out.
ELEMENTWISE_COST = 130


@dataclass(frozen=True)
class Shape:
    """What a run's cost depends on, besides its spec."""

    sources: int
    classes: int
    validation_images: float
    test_images: float

    @staticmethod
    def of(spec: RunSpec, sizes: Mapping[str, float], classes: int) -> "Shape":
        """`sizes` counts each domain's images."""
        sources = [size for domain, size in sizes.items() if domain not in spec.held_out]
        return Shape(len(sources), classes, spec.validation_fraction * sum(sources), sum(sizes.values()) - sum(sources))

    def total(self, spec: RunSpec, per_trained_image: float, per_evaluated_image: float) -> float:
        """The held-out domain is tested twice, as selected and at the last step, and in an oracle run every time."""
        validations = -(-spec.backbone.steps // spec.backbone.validate_every)
        tests = min(2, validations) + (validations if spec.oracle else 0)
        evaluated_images = validations * self.validation_images + tests * self.test_images
        probed_images = spec.probed_steps(self.sources, self.classes) * self.sources * spec.backbone.batch_size
        evaluated_images += probed_images / spec.backbone.views
        trained_images = spec.backbone.steps * self.sources * spec.backbone.batch_size
        return trained_images * per_trained_image + evaluated_images * per_evaluated_image


def _backbones(spec: RunSpec) -> int:
    one_branch = spec.method in ("di", "ds", "di_meta", "ds_meta")
    return 2 if spec.method == "erm_two_backbones" or (spec.method in MDSDI_FORMS and not one_branch) else 1


def _size(backbone: BackboneSpec) -> tuple[float, float]:
    """Multiply-adds for one image, and weights. An architecture that is not listed counts as ResNet-50."""
    pixels = backbone.image_size**2
    if backbone.kind == "frozen":
        weights = 2.0 * FROZEN_FEATURES * (backbone.adapter_width or 0)
        return weights + FROZEN_FEATURES * ELEMENTWISE_COST, weights
    if backbone.kind == "convnet":
        width = backbone.width or 0
        weights = 9.0 * (3 * width + 10 * width**2)
        return pixels * (27 * width + 22.5 * width**2 + 2.5 * width * ELEMENTWISE_COST), weights
    operations, weights = RESNET_SIZES.get(backbone.arch, RESNET_SIZES["resnet50"])
    return operations * 1e9 * pixels / 224**2, weights * 1e6


def model_bytes(spec: RunSpec) -> float:
    copies = len(spec.members) if spec.recipe == "eoa" else 1
    backbones = _backbones(spec)
    if spec.method in SPARE_BACKBONE:
        backbones += 1
    return 4 * copies * _size(spec.backbone)[1] * backbones


def multiply_adds(spec: RunSpec, shape: Shape) -> float:
    """Of a whole run. A backward pass costs two forward ones."""
    forward = _size(spec.backbone)[0]
    if spec.method == "arm":
        forward += ARM_CONTEXT_PER_PIXEL * spec.backbone.image_size**2
    passes = PASSES.get(spec.method, MDSDI_PASSES if spec.method in MDSDI_FORMS else 1)
    return shape.total(spec, 3 * forward * passes, forward * _backbones(spec))
