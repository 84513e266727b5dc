"""The cores and GPUs that this process may use."""

import os


def visible_gpus(device: str) -> list[str]:
    """The GPUs that torch can use, as CUDA_VISIBLE_DEVICES names them. Unless `device` is cpu, it imports torch."""
    if device == "cpu":
        return []
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return ([name.strip() for name in chosen.split(",")] if chosen else list(map(str, range(count))))[:count]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
