"""Any image file as the RGB picture that a person sees in it."""

import io
import math
import threading
from typing import Any

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .avif .ppm .pgm .jp2 .heic .heif".split()
)
# Pillow can also hand a file to Ghostscript, which nothing here should reach.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000")
HEIF_MARKS = tuple(b"ftyp" + brand for brand in (b"heic", b"heix", b"heim", b"heis", b"hevc", b"mif1", b"msf1"))


class UnreadableImageError(Exception):
    """The message completes "the file ..."."""


class OversizedImageError(UnreadableImageError):
    pass


class MissingDecoderError(UnreadableImageError):
    pass


class _LenientPillow:
    """Pillow's two limits belong to the process. The first thread to decode lifts them; the last puts them back."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._saved: tuple[int | None, bool] = (None, False)

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._saved = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
                # `max_megapixels` takes the first one's place. The benchmarks hold truncated JPEGs.
                Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = None, True
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = self._saved


_lenient_pillow = _LenientPillow()


def decode(content: bytes, at_least: int | None = None, max_megapixels: float = math.inf) -> Image.Image:
    """Decode to upright RGB. A JPEG is decoded at reduced size, keeping both sides `at_least` long."""
    if not content:
        raise UnreadableImageError("is empty")
    try:
        with _lenient_pillow:
            opened = _open(content)
            width, height = opened.size
            if width * height > max_megapixels * 1e6:
                raise OversizedImageError(
                    f"has {width} x {height} pixels, above the limit of {max_megapixels:g} million. "
                    "Shrink it, or raise data.max_megapixels"
                )
            image: Image.Image = opened if isinstance(opened, Image.Image) else opened.to_pillow()
            if at_least:
                image.draft(None, (at_least, at_least))
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return _to_rgb(image)
    except (UnreadableImageError, MemoryError):
        raise
    except Exception as error:  # decoders raise nearly anything on damaged input
        raise UnreadableImageError("cannot be decoded as an image") from error


def _open(content: bytes) -> Any:
    """A Pillow image or a HEIF file, of which only the header is read so far."""
    Image.init()
    try:
        return Image.open(io.BytesIO(content), formats=[name for name in FORMATS if name in Image.OPEN])
    except UnidentifiedImageError:
        if content[4:12] not in HEIF_MARKS:
            raise
    try:
        # Not through its Pillow plugin, which would stay registered and gives a black picture for a damaged file.
        from pillow_heif import open_heif
    except ImportError:
        raise MissingDecoderError(
            "is a HEIC photo, which needs a decoder. "
            'Run `pip install pillow-heif`, or `pip install ".[heic]"` in a clone'
        ) from None
    return open_heif(io.BytesIO(content))


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow would clip these at 255, which turns a 16-bit picture white.
        values = np.asarray(image, dtype=np.float32)
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else max(255, values.max())
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
