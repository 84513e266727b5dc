"""Quicker arithmetic for a frozen encoder. An image's features never depend on the other images of its batch."""

import torch
from torch import Tensor, nn

from mdsdi.spec.backbone_config import Embedding

INT8_LIMIT = 127
# CUDA multiplies integers only where the sides are multiples of 8, and there are more than 16 rows.
INT8_ALIGNMENT = 8
FEWEST_INT8_ROWS = 17


def _quantised(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each row in int8, and the step of its scale."""
    steps = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True)).clamp_min_(1e-12) / INT8_LIMIT
    return (rows / steps).round_().to(torch.int8), steps


class Int8Linear(nn.Module):
    """A linear layer that multiplies in int8, with a scale for each output and for each token."""

    whole: Tensor
    steps: Tensor

    def __init__(self, exact: nn.Linear) -> None:
        super().__init__()
        whole, steps = _quantised(exact.weight.detach())
        self.register_buffer("whole", whole.T.contiguous(), persistent=False)
        self.register_buffer("steps", steps.T, persistent=False)
        # Under their own names: attention layers read them, and a saved encoder holds them.
        self.weight = exact.weight
        self.bias = exact.bias

    def forward(self, tokens: Tensor) -> Tensor:
        whole, steps = _quantised(tokens.flatten(0, -2))
        count = len(whole)
        if count < FEWEST_INT8_ROWS:
            whole = nn.functional.pad(whole, (0, 0, 0, FEWEST_INT8_ROWS - count))
        outputs = torch._int_mm(whole, self.whole)[:count].to(tokens.dtype).mul_(steps).mul_(self.steps)
        if self.bias is not None:
            outputs += self.bias
        return outputs.unflatten(0, tokens.shape[:-1])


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
    if embedding == "int8":
        for parent in list(encoder.modules()):
            for name, layer in parent.named_children():
                if type(layer) is nn.Linear and not any(side % INT8_ALIGNMENT for side in layer.weight.shape):
                    setattr(parent, name, Int8Linear(layer))
    return encoder
