"""Vision models of transformers: DINOv2, ViT, CLIP's vision tower, ResNet and their like."""

import inspect
import json
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn

from mdsdi.errors import UserError, listed, require_library
from mdsdi.models.resampling import ResamplingByMatrices, needs_matrices
from mdsdi.models.resnet import accept_channels, feature_width
from mdsdi.spec.hub_models import READING_KEY

Pooling = Literal["usual", "classifier", "mean"]
CLASSIFIER = "classifier."


class Pooled(nn.Module):
    """A model's own summary of an image.

    The `usual` one is its pooling layer's output, or else its class token. `classifier` is for a classification model
    whose last layer is gone, and `mean` is that of the patches.
    """

    def __init__(self, model: Any, pooling: Pooling = "usual", bgr: bool = False) -> None:
        super().__init__()
        self.model = model
        self.pooling = pooling
        self.bgr = bgr
        resizable = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if resizable else {}
        self._resampling = ResamplingByMatrices()

    def in_own_order(self, images: Tensor) -> Tensor:
        return torch.cat([images[:, :3].flip(1), images[:, 3:]], 1) if self.bgr else images

    def outputs(self, images: Tensor) -> Any:
        options: dict[str, Any] = dict(self.options)
        config = self.model.config
        if config.model_type == "vit_mae" and not config.mask_ratio:  # it would still shuffle the patches
            patches = (images.shape[2] // config.patch_size) * (images.shape[3] // config.patch_size)
            options["noise"] = torch.arange(patches, device=images.device).expand(images.shape[0], -1)
        with self._resampling if needs_matrices(images) else nullcontext():
            return self.model(pixel_values=self.in_own_order(images), **options)

    def forward(self, images: Tensor) -> Tensor:
        output = self.outputs(images)
        if self.pooling == "classifier":
            return output.logits
        if self.pooling == "mean":
            return output.last_hidden_state.mean(1)
        pooled = output.get("pooler_output")
        return output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)


def vision_model(
    name: str, architecture: str, channels: int, image_size: int, state: Mapping[str, Tensor] | None
) -> tuple[nn.Sequential, int]:
    """The stages, and the number of features. `architecture` is the model's configuration, as JSON."""
    network = pooled_model(name, architecture, state)
    accept_channels(network, channels)
    for layer in network.modules():  # several compare their input with this
        if hasattr(layer, "num_channels") and not isinstance(layer, nn.GroupNorm):
            layer.num_channels = channels  # type: ignore[assignment]
    return nn.Sequential(network), feature_width(network, name, channels, image_size)


def pooled_model(name: str, architecture: str, state: Mapping[str, Tensor] | None) -> Pooled:
    require_library("transformers", name)
    import transformers

    transformers.logging.set_verbosity_error()  # it would list the classifier that we leave out
    transformers.logging.disable_progress_bar()
    values = json.loads(architecture)
    reading = values.pop(READING_KEY, {})
    config = transformers.AutoConfig.for_model(**values)
    mapping = transformers.MODEL_MAPPING
    has_classifier = reading.get("pooling") == "classifier"
    if has_classifier:
        mapping = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    if type(config) not in mapping:
        raise UserError(f"{name} has no plain vision model in transformers. Use one such as facebook/dinov2-small.")
    classes = mapping[type(config)]
    cls = classes[0] if isinstance(classes, tuple) else classes
    options: dict[str, Any] = {}
    # A classifier's checkpoint has no weights for their pooling layer.
    if config.model_type in ("vit", "deit") and not has_classifier:
        options["add_pooling_layer"] = False
    model = cls(config, **options) if state is None else _pretrained(name, cls, config, options, state)
    if has_classifier:
        if not isinstance(getattr(model, "classifier", None), nn.Linear):
            raise UserError(f"{name} has no plain last layer before which to read its features. Use another model.")
        model.classifier = nn.Identity()
    return Pooled(model, **reading).eval()


def _pretrained(name: str, cls: Any, config: Any, options: dict[str, Any], state: Mapping[str, Tensor]) -> Any:
    """Loaded by transformers, with every weight but a classifier's."""
    weights = {key: value for key, value in state.items() if not key.startswith(CLASSIFIER)}
    model, report = cls.from_pretrained(
        None,
        config=config,
        state_dict=weights,
        dtype=torch.float32,
        use_kernels=False,
        output_loading_info=True,
        **options,
    )
    missing = [key for key in report["missing_keys"] if not key.startswith(CLASSIFIER)]
    if missing := [key for key in missing if "num_batches_tracked" not in key]:
        raise UserError(
            f"The weights of {name} lack {listed(sorted(missing), 3)}, so its features would be partly random. "
            "Fetch the model again, or use a checkpoint that has them."
        )
    return model
