import torch
from torch import Tensor


def widened(values: Tensor) -> Tensor:
    """In float64, for a small computation that cancels badly. Apple's GPUs have only float32."""
    return values.to(torch.float32 if values.is_mps else torch.float64)
