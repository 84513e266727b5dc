"""Copies from the host to a device."""

import torch
from torch import Tensor

# CUDA has taken the values by the time such a call returns. Apple's mps may read them after they are freed.
QUEUEING_DEVICES = ("cuda",)


def may_queue(device: torch.device) -> bool:
    """Whether a copy to this device need not wait for it."""
    return device.type in QUEUEING_DEVICES


def sent(values: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    return values.to(dtype or values.dtype).to(device, non_blocking=may_queue(device))
