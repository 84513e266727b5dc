"""Quicker arithmetic for a frozen encoder. An image's features never depend on the other images of its batch."""

import torch
from torch import Tensor, nn

from mdsdi.spec.backbone_config import Embedding


class InBf16(nn.Module):
    """Matrix products and convolutions in bf16. Sums and normalisations stay in float32."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        for layer in encoder.modules():
            if type(layer) is nn.Linear:
                layer.bfloat16()  # once, where autocast would at every call

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, torch.bfloat16):
            return self.encoder(images.float()).to(images.dtype)


def quickened(encoder: nn.Module, embedding: Embedding) -> nn.Module:
    """The float32 `encoder` in the arithmetic that `frozen.embedding` names. It is changed in place."""
    if embedding == "bf16":
        return InBf16(encoder)
    return encoder
