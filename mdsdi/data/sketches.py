"""Small square versions of pictures, in which copies are sought and augmentations tried."""

import tempfile
import weakref

import numpy as np
from PIL import Image

SIDE = 48
LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def sketch_of(picture: Image.Image) -> np.ndarray:
    """An RGB picture as uint8 [SIDE, SIDE, 3]."""
    return np.asarray(picture.resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def greys_of(sketches: np.ndarray) -> np.ndarray:
    return np.asarray(sketches.astype(np.float32) @ LUMA)


class SketchFile:
    """Sketches in a temporary file, since a million of them would fill the memory."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._count = 0

    def add(self, picture: Image.Image) -> None:
        self._file.write(sketch_of(picture).tobytes())
        self._count += 1

    def as_array(self) -> np.ndarray:
        """All that were added, mapped from the file."""
        if not self._count:
            return np.zeros((0, SIDE, SIDE, 3), np.uint8)
        self._file.flush()
        return np.memmap(self._file, np.uint8, "r", shape=(self._count, SIDE, SIDE, 3))
