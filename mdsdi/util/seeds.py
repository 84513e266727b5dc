"""Seeds derived by name, so that no draw depends on which others came before it."""

import hashlib

import numpy as np


def derive(*names: object) -> int:
    return int.from_bytes(hashlib.sha256("\0".join(map(str, names)).encode()).digest()[:4], "big")


def stream(*names: object) -> np.random.RandomState:
    # NumPy guarantees RandomState's sequence across versions, and not Generator's.
    return np.random.RandomState(derive(*names))
