"""Quicker arithmetic: bf16, and whether it is quicker here."""

import time
from functools import cache

import torch
from torch import Tensor, nn

from mdsdi.spec.backbone_config import Embedding

TIMED_SIDE = 384
TIMINGS = 5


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


@cache
def bf16_is_quicker(device: torch.device) -> bool:
    """A CPU is timed: it is twice as quick with instructions for bf16, and several times slower without them."""
    if device.type != "cpu":
        return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return _product_seconds(torch.bfloat16) < _product_seconds(torch.float32)


def _product_seconds(dtype: torch.dtype) -> float:
    matrix = torch.ones(TIMED_SIDE, TIMED_SIDE, dtype=dtype)
    times = []
    for _ in range(TIMINGS):
        start = time.perf_counter()
        torch.mm(matrix, matrix)
        times.append(time.perf_counter() - start)
    return min(times)


def quickened(encoder: nn.Module, embedding: Embedding) -> nn.Module:
    """The float32 `encoder` in the arithmetic that `frozen.embedding` names. It is changed in place."""
    if embedding == "bf16":
        return InBf16(encoder)
    return encoder
