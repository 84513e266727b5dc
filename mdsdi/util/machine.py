"""The cores, GPUs and memory that this process may use."""

import ctypes
import os
import platform

MOST_LOADER_THREADS = 8
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from malloc.h


def visible_gpus(device: str) -> list[str]:
    """The CUDA GPUs that torch can use, as CUDA_VISIBLE_DEVICES names them. Looking for them imports torch."""
    if device in ("cpu", "mps"):
        return []
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return ([name.strip() for name in chosen.split(",")] if chosen else list(map(str, range(count))))[:count]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def spare_threads(processes: int) -> int:
    """The loader threads for each of these processes, which share the cores and keep one each to drive a GPU."""
    return max(1, min(MOST_LOADER_THREADS, usable_cores() // processes - 1))


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. It would unmap each activation, and fault every page in again a step later."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
