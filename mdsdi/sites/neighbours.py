"""Cosine similarities between features, in memory that does not grow with their square."""

from collections.abc import Iterator

import numpy as np

from mdsdi.methods.shared.linear import unit_length
from mdsdi.util.progress import track

BLOCK_VALUES = 4_000_000


def similarity_blocks(queries: np.ndarray, known: np.ndarray, doing: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Some rows of `queries` at a time, with their similarity to all of `known`. `doing` names the progress bar."""
    known = unit_length(known)
    size = max(1, BLOCK_VALUES // len(known))
    starts = range(0, len(queries), size)
    for start in track(starts, doing, len(starts)):
        block = unit_length(queries[start : start + size])
        yield start + np.arange(len(block)), block @ known.T


def distance_to_nearest(queries: np.ndarray, known: np.ndarray) -> np.ndarray:
    """One minus each query's highest similarity."""
    blocks = similarity_blocks(queries, known, "Comparing images")
    return 1 - np.concatenate([similarities.max(1) for _, similarities in blocks])
