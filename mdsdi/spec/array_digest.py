"""The digest that a safetensors file of ours carries in its header, by which silent damage shows."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

DIGEST_KEY = "content_sha256"
# Datasets and splits are left out: DVC knows them by their bytes, which must stay as they are.
UNDIGESTED_KINDS = ("index", "split", "samples")


def content_digest(arrays: Mapping[str, np.ndarray], header: Mapping[str, Any]) -> str:
    """Of the header, and of each array's name, type, shape and values."""
    layout = {name: [array.dtype.name, array.shape] for name, array in arrays.items()}
    as_read = json.loads(json.dumps([header, layout]))  # keys that are numbers come back as text, in another order
    digest = hashlib.sha256(json.dumps(as_read, sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(np.ascontiguousarray(arrays[name]).reshape(-1).data)
    return digest.hexdigest()


def with_digest(kind: str, arrays: Mapping[str, np.ndarray], header: Mapping[str, Any]) -> dict[str, Any]:
    if kind in UNDIGESTED_KINDS:
        return dict(header)
    return {**header, DIGEST_KEY: content_digest(arrays, header)}
