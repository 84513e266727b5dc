"""Files that end too early: one that lacks only its last bytes is whole, and one that lacks a visible part is not."""

import re

import numpy as np
from PIL import Image

JPEG_MARK = b"\xff\xd8"
JPEG_END = b"\xff\xd9"
FORGIVEN_BYTES = 64
# A JPEG decoder paints what is missing in this grey.
MISSING_GREY = 128
MOST_MISSING_ROWS = 0.01
# The header of the scan that brings the finest brightness of a progressive JPEG: coefficients up to 63, last bit.
_FINAL_SCAN = re.compile(rb"\xff\xda\x00\x08\x01\x01..\x3f[\x00\x10]", re.DOTALL)


def with_an_end(content: bytes) -> bytes:
    """The file with what a decoder needs in the place of its last bytes."""
    return content + (JPEG_END if content.startswith(JPEG_MARK) else bytes(FORGIVEN_BYTES))


def lacks_a_part(image: Image.Image, content: bytes) -> bool:
    """For a picture that decoded only `with_an_end`."""
    if not content.startswith(JPEG_MARK):
        return False  # its decoder has counted the pixels
    if image.info.get("progressive") and not _FINAL_SCAN.search(content):
        return True
    rows = np.asarray(image).reshape(image.height, -1).astype(np.int16)
    # In CMYK the missing part has another colour, so there any flat row counts.
    fill = np.tile(rows[:, :4], image.width) if image.mode == "CMYK" else MISSING_GREY
    is_missing = (rows == fill).all(1)
    at_the_bottom = np.cumprod(is_missing[::-1]).sum()
    return bool(at_the_bottom > MOST_MISSING_ROWS * image.height)
