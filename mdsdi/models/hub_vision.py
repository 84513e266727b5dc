"""Vision models of transformers: DINOv2, ViT, CLIP's vision tower, ResNet and their like."""

import inspect
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mdsdi.models.resnet import accept_channels, feature_width
from mdsdi.util.errors import UserError, listed, require_library


class Pooled(nn.Module):
    """The model's own summary of an image, and else its class token."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        resizable = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if resizable else {}

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(pixel_values=images, **self.options)
        pooled = output.get("pooler_output")
        return output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)


def vision_model(
    name: str, architecture: str, channels: int, image_size: int, state: Mapping[str, Tensor] | None
) -> tuple[nn.Sequential, int]:
    """The stages, and the number of features. `architecture` is the model's configuration, as JSON."""
    require_library("transformers", name)
    import transformers

    transformers.logging.set_verbosity_error()  # it would list the classifier that we leave out
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(**json.loads(architecture))
    if type(config) not in transformers.MODEL_MAPPING:
        raise UserError(f"{name} has no plain vision model in transformers. Use one such as facebook/dinov2-small.")
    cls = transformers.MODEL_MAPPING[type(config)]
    options: dict[str, Any] = {}
    if config.model_type in ("vit", "deit"):  # a classifier's checkpoint has no weights for their pooling layer
        options["add_pooling_layer"] = False
    if state is None:
        model = cls(config, **options)
    else:
        options |= {"dtype": torch.float32, "use_kernels": False, "output_loading_info": True}
        model, report = cls.from_pretrained(None, config=config, state_dict=dict(state), **options)
        if missing := [key for key in report["missing_keys"] if "num_batches_tracked" not in key]:
            raise UserError(f"The weights of {name} lack {listed(sorted(missing), 3)}. Fetch the model again.")
    accept_channels(model, channels)
    for layer in model.modules():  # several compare their input with this
        if hasattr(layer, "num_channels") and not isinstance(layer, nn.GroupNorm):
            layer.num_channels = channels
    network = Pooled(model).eval()
    return nn.Sequential(network), feature_width(network, name, channels, image_size)
