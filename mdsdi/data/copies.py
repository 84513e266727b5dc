"""Near copies: a picture that was resized or saved again, or the next frame of a clip.

A coarse description proposes pairs, in time that grows with the number of pictures and not with its square. The
pixels then decide: two pictures are near copies if a slight shift, blur and change of contrast turn one into the other.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.cluster.hierarchy import DisjointSet
from scipy.fft import dctn
from scipy.ndimage import uniform_filter
from threadpoolctl import threadpool_limits

from mdsdi.data.sketches import greys_of
from mdsdi.util.progress import track
from mdsdi.util.seeds import stream

COARSE_FREQUENCIES = 8
LEAST_COSINE = 0.9
ROUNDS = 8
BLOCK = 128
REACH = 2  # how far a copy may be shifted, in pixels of a sketch
RIM = 4
LEAST_DETAIL = 0.5  # in greys; a flatter picture has nothing to be known by
# What may be left unexplained, as a share of the fine detail: of all of it, and in the typical strip of the picture.
# Parts from one production line agree in a few strong marks, and differ in the strips between those.
MOST_MISMATCH = 0.45
MOST_TYPICAL_MISMATCH = 0.6


class Copy(NamedTuple):
    """A picture, an earlier one that it repeats, and the share of its fine detail that the two have in common."""

    row: int
    original: int
    similarity: float


def find_copies(sketches: np.ndarray, rows: np.ndarray, features: np.ndarray | None = None) -> list[Copy]:
    """Among these `rows`, enough pairs to link each set of near copies: n copies give n - 1.

    `features` of length 1, one for each sketch, propose further pairs.
    """
    if len(rows) < 2:
        return []
    with threadpool_limits(1):  # the products are small, and threads would wait on each other
        search = _Search(sketches, rows)
        search.link_by(search.coarse)
        if features is not None:
            search.link_by(features[rows])
    return search.copies


def low_frequencies(sketches: np.ndarray, count: int) -> np.ndarray:
    """Each sketch's first `count` × `count` cosine coefficients, without those that are constant along an axis."""
    parts = []
    for start in range(0, len(sketches), BLOCK):
        spectrum = dctn(greys_of(sketches[start : start + BLOCK]), axes=(1, 2), norm="ortho")
        parts.append(spectrum[:, 1 : count + 1, 1 : count + 1].reshape(len(spectrum), -1))
    return np.concatenate(parts)


def has_detail(sketch: np.ndarray) -> bool:
    return bool(_detail(_without_lines(sketch)).std() >= LEAST_DETAIL)


def copy_similarity(first: np.ndarray, second: np.ndarray) -> float | None:
    """The share of their fine detail that two sketches have in common, or None if they are no near copies."""
    if np.array_equal(first, second):
        return 1.0
    one = _without_lines(first)
    other = _without_lines(second)
    mismatch = min(_mismatch(one, other), _mismatch(other, one))
    return 1 - mismatch**2 if mismatch <= MOST_MISMATCH else None


def _without_lines(sketch: np.ndarray) -> np.ndarray:
    """Its greys without its rim, and without what runs across the whole picture: different pictures share those."""
    greys = greys_of(sketch[RIM:-RIM, RIM:-RIM]).astype(np.float64)
    greys -= greys.mean(0)
    return np.asarray(greys - greys.mean(1, keepdims=True))


def _inner(greys: np.ndarray) -> np.ndarray:
    return greys[REACH:-REACH, REACH:-REACH]


def _detail(greys: np.ndarray) -> np.ndarray:
    return _inner(greys - uniform_filter(greys, 2 * REACH + 1))


def _mismatch(target: np.ndarray, source: np.ndarray) -> float:
    """What the best small filter of `source` leaves unexplained of `target`, as a share of its fine detail."""
    detail = _detail(target)
    if detail.std() < LEAST_DETAIL:
        return np.inf
    wanted = _inner(target).ravel()
    shifts = sliding_window_view(source, (2 * REACH + 1, 2 * REACH + 1)).reshape(len(wanted), -1)
    # The ridge keeps the filter from amplifying what is mere rounding.
    ridge = 0.1 * len(wanted) * np.eye(shifts.shape[1])
    weights = np.linalg.solve(shifts.T @ shifts + ridge, shifts.T @ wanted)
    unexplained = (wanted - shifts @ weights).reshape(detail.shape)
    for axis in (0, 1):
        by_strip = unexplained.std(axis) / np.maximum(detail.std(axis), LEAST_DETAIL)
        if np.median(by_strip) > MOST_TYPICAL_MISMATCH:
            return np.inf
    return float(unexplained.std() / detail.std())


class _Search:
    """Pictures go by their position in `rows`."""

    def __init__(self, sketches: np.ndarray, rows: np.ndarray) -> None:
        self.sketches = sketches
        self.rows = rows
        coarse = low_frequencies(sketches, COARSE_FREQUENCIES)[rows]
        self.coarse = coarse / np.linalg.norm(coarse, axis=1, keepdims=True).clip(1e-3)
        self.sets = DisjointSet(range(len(rows)))
        self.copies: list[Copy] = []

    def link_by(self, descriptions: np.ndarray) -> None:
        """In each round, try each picture with the most similar one of its block that is neither linked nor tried."""
        tried = np.full((len(descriptions), ROUNDS), -1)
        for turn in track(range(ROUNDS), "Looking for copies", ROUNDS):
            for block in _blocks(descriptions, stream("copies", turn)):
                sets = np.array([self.sets[position] for position in block.tolist()])
                similarities = descriptions[block] @ descriptions[block].T
                was_tried = (tried[block, :turn, None] == block).any(1)
                similarities[was_tried | was_tried.T | (sets[:, None] == sets)] = -1
                is_near = similarities.max(1) >= LEAST_COSINE
                nearest = block[similarities.argmax(1)]
                for one, other in zip(block[is_near].tolist(), nearest[is_near].tolist(), strict=True):
                    tried[one, turn] = other
                    if tried[other, turn] != one and not self.sets.connected(one, other):
                        self._link_if_copies(one, other)

    def _link_if_copies(self, one: int, other: int) -> None:
        original, row = sorted(self.rows[[one, other]].tolist())
        if (similarity := copy_similarity(self.sketches[original], self.sketches[row])) is not None:
            self.sets.merge(one, other)
            self.copies.append(Copy(row, original, similarity))


def _blocks(descriptions: np.ndarray, random: np.random.RandomState) -> Iterator[np.ndarray]:
    """The leaves of a random projection tree. Similar descriptions mostly share one."""
    waiting = [np.arange(len(descriptions))]
    while waiting:
        block = waiting.pop()
        if len(block) <= BLOCK:
            yield block
            continue
        direction = np.asarray(random.standard_normal(descriptions.shape[1]), np.float32)
        waiting += np.array_split(block[np.argsort(descriptions[block] @ direction, kind="stable")], 2)
