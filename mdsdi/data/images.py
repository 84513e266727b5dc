"""Any image file as the RGB picture that a person sees in it."""

import io
import math

import numpy as np
from PIL import Image, ImageFile, ImageOps

IMAGE_SUFFIXES = frozenset(".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .avif .ppm .pgm .jp2".split())
# Pillow can also hand a file to Ghostscript, which nothing here should reach.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000")

# The benchmarks hold truncated JPEGs, which DomainBed loads.
ImageFile.LOAD_TRUNCATED_IMAGES = True
# `data.max_megapixels` takes the place of Pillow's own limit.
Image.MAX_IMAGE_PIXELS = None


class UnreadableImageError(Exception):
    """The message completes "the file ..."."""


class OversizedImageError(UnreadableImageError):
    pass


def decode(content: bytes, at_least: int | None = None, max_megapixels: float = math.inf) -> Image.Image:
    """Decode to upright RGB. A JPEG is decoded at reduced size, keeping both sides `at_least` long."""
    if not content:
        raise UnreadableImageError("is empty")
    try:
        Image.init()
        image: Image.Image = Image.open(io.BytesIO(content), formats=[name for name in FORMATS if name in Image.OPEN])
        if image.width * image.height > max_megapixels * 1e6:
            raise OversizedImageError(
                f"has {image.width} x {image.height} pixels, above the limit of {max_megapixels:g} million. "
                "Shrink it, or raise data.max_megapixels"
            )
        if at_least:
            image.draft(None, (at_least, at_least))
        ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image)
    except (UnreadableImageError, MemoryError):
        raise
    except Exception as error:  # decoders raise nearly anything on damaged input
        raise UnreadableImageError("cannot be decoded as an image") from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow would clip these at 255, which turns a 16-bit picture white.
        values = np.asarray(image, dtype=np.float32)
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else max(255, values.max())
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
