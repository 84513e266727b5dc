"""A mark of 32 bytes for each picture, by which a model knows the ones that it trained on, also when resized.

A mark holds the signs of a picture's 256 lowest frequencies. Those say too little of a flat picture, or of one among
many that look alike, and there the mark is a digest of the pixels.
"""

import base64
import hashlib
from collections.abc import Iterable

import numpy as np
from PIL import Image

from mdsdi.data.images import Decoded, read_page
from mdsdi.data.intensity import Intensity
from mdsdi.data.sketches import sketch_of

# Enough of a JPEG to tell pictures apart, and quick to decode.
PROOF_SIDE = 64
FREQUENCIES = 16
MARK_BYTES = FREQUENCIES**2 // 8
MOST_DIFFERENT_BITS = 12


def signature_of(page: Decoded) -> bytes:
    """Equal for equal pictures, whatever their files' format."""
    pixels = np.asarray(page.ready) if page.values is None else page.values
    return hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).digest()


def preview_of(page: Decoded) -> Image.Image:
    """A deep picture over its own range, since the dataset's window is not known yet."""
    return page.picture(Intensity())


def marks_of(sketches: np.ndarray, signatures: list[bytes], look_alikes: Iterable[int] = ()) -> np.ndarray:
    """uint8 [pictures, MARK_BYTES]."""
    from mdsdi.data.copies import has_detail, low_frequencies

    marks = np.packbits(low_frequencies(sketches, FREQUENCIES) > 0, axis=1)
    flat = [row for row, sketch in enumerate(sketches) if not has_detail(sketch)]
    for row in (*flat, *look_alikes):
        marks[row] = np.frombuffer(signatures[row], np.uint8)
    return marks


def marks_of_file(content: bytes, as_published: bool = False) -> np.ndarray:
    """The two marks that a dataset may have given this picture."""
    page = read_page(content, PROOF_SIDE, as_published=as_published)
    sketches = np.stack([sketch_of(preview_of(page))] * 2)
    return marks_of(sketches, [signature_of(page)] * 2, look_alikes=[1])


def as_text(marks: np.ndarray) -> str:
    return base64.b64encode(marks.tobytes()).decode()


def from_text(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), np.uint8).reshape(-1, MARK_BYTES)


def any_among(marks: np.ndarray, known: np.ndarray) -> bool:
    """Whether one of these marks is that of a `known` picture, or of its near copy."""
    differences = known.view(np.uint64) ^ np.ascontiguousarray(marks).view(np.uint64)[:, None]
    return bool((np.bitwise_count(differences).sum(2) <= MOST_DIFFERENT_BITS).any())
