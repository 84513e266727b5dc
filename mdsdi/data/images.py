"""Any image file as the RGB picture that a person sees in it."""

import hashlib
import io
import math
import threading
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from mdsdi.data import dicom
from mdsdi.data.intensity import Intensity, Levels, levels_of, to_greys

IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .avif .ppm .pgm .jp2 .heic .heif".split()
)
# Pillow can also hand a file to Ghostscript, which nothing here should reach.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000")
HEIF_MARKS = tuple(b"ftyp" + brand for brand in (b"heic", b"heix", b"heim", b"heis", b"hevc", b"mif1", b"msf1"))
JPEG_MARK = b"\xff\xd8"
DEEP_MODES = ("I", "F")
PAGES = "mdsdi_pages"


class UnreadableImageError(Exception):
    """The message completes "the file ..."."""


class OversizedImageError(UnreadableImageError):
    pass


class MissingDecoderError(UnreadableImageError):
    pass


class _LenientPillow:
    """Pillow's two limits belong to the process. The first thread to decode lifts them; the last puts them back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._saved: tuple[int | None, bool] = (None, False)

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._saved = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
                # `max_megapixels` takes the first one's place. The benchmarks hold truncated JPEGs.
                Image.MAX_IMAGE_PIXELS = None
                ImageFile.LOAD_TRUNCATED_IMAGES = True
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = self._saved


_lenient_pillow = _LenientPillow()


@dataclass(frozen=True)
class Decoded:
    """A file's first page, upright. It is `ready` as RGB, or else deep: `values` that await an intensity rule."""

    ready: Image.Image | None = None
    values: np.ndarray | None = None
    levels: Levels | None = None
    is_inverted: bool = False
    pages: int = 1
    patient: str | None = None

    def picture(self, intensity: Intensity | None = None) -> Image.Image:
        """RGB. Its `info` holds the file's number of pages under `PAGES`."""
        picture = self.ready
        if picture is None:
            assert self.values is not None and self.levels is not None
            picture = _grey_picture(to_greys(self.values, *self.levels.bounds(intensity)), self.is_inverted)
        picture.info[PAGES] = self.pages
        return picture


def decode(
    content: bytes,
    at_least: int | None = None,
    max_megapixels: float = math.inf,
    intensity: Intensity | None = None,
) -> Image.Image:
    """Decode to upright RGB. `at_least` is for previews, and never for a network: see `read_page`."""
    return read_page(content, at_least, max_megapixels, bool(intensity and intensity.chosen)).picture(intensity)


def read_page(
    content: bytes, at_least: int | None = None, max_megapixels: float = math.inf, ignore_window: bool = False
) -> Decoded:
    """With `at_least`, a JPEG is decoded quickly at reduced size, keeping both sides that long.

    With `ignore_window`, a DICOM file's own window is not applied.
    """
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
            if isinstance(opened, dicom.DicomFile):
                return _dicom_page(opened, ignore_window)
            return _pillow_page(opened if isinstance(opened, Image.Image) else opened.to_pillow(), at_least)
    except (UnreadableImageError, MemoryError):
        raise
    except Exception as error:  # decoders raise nearly anything on damaged input
        raise UnreadableImageError("cannot be decoded as an image") from error


def pixels_digest(content: bytes, size: int, intensity: Intensity | None) -> bytes:
    """A name for a file's pixels at this size. Where earlier releases had the same, it is the file's SHA-256."""
    digest = hashlib.sha256(content)
    is_jpeg = content.startswith(JPEG_MARK)
    if not (is_jpeg or intensity):
        return digest.digest()
    try:
        with _lenient_pillow:
            opened = _open(content)
    except Exception:  # it has no pixels, and decoding it will tell why
        return digest.digest()
    if is_jpeg and min(opened.size) >= 2 * size:  # which they decoded at reduced size
        digest.update(b"decoded whole")
    elif intensity and (isinstance(opened, dicom.DicomFile) or opened.mode.startswith(DEEP_MODES)):
        digest.update(repr((intensity.window, intensity.chosen)).encode())
    return digest.digest()


def _open(content: bytes) -> Any:
    """A Pillow image, a HEIF file or a DICOM file, of which only the header is read so far."""
    if dicom.has_mark(content):
        return _open_dicom(content)
    Image.init()
    try:
        return Image.open(io.BytesIO(content), formats=[name for name in FORMATS if name in Image.OPEN])
    except UnidentifiedImageError:
        if content.startswith(dicom.BARE_STARTS):
            return _open_dicom(content)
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


def _open_dicom(content: bytes) -> dicom.DicomFile:
    try:
        return dicom.DicomFile(content)
    except ImportError:
        raise MissingDecoderError(f"is a DICOM file, which needs a reader. {dicom.INSTALL}") from None


def _pillow_page(image: Image.Image, at_least: int | None) -> Decoded:
    pages = _count_pages(image)
    if at_least:
        image.draft(None, (at_least, at_least))
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(DEEP_MODES):
        # Pillow would clip these at 255, which turns a 16-bit picture white.
        values = np.asarray(image, dtype=np.float32)
        return Decoded(values=values, levels=levels_of(values, _white_of(image.mode, values)), pages=pages)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return Decoded(image if image.mode == "RGB" else image.convert("RGB"), pages=pages)


def _count_pages(image: Image.Image) -> int:
    if image.format == "MPO":  # a camera's JPEG, whose further frames are previews and depth maps
        return 1
    try:
        return int(getattr(image, "n_frames", 1))
    except Exception:  # a damaged later page leaves the first one sound
        image.seek(0)
        return 2


def _white_of(mode: str, values: np.ndarray) -> float:
    if mode != "F":
        return 65535
    brightest = float(values.max(initial=0, where=np.isfinite(values)))
    return 1 if brightest <= 1 else max(255, brightest)


def _dicom_page(file: dicom.DicomFile, ignore_window: bool) -> Decoded:
    if not file.has_picture:
        raise UnreadableImageError("is a DICOM file that holds no picture, or is cut short")
    if codec := file.missing_codec:
        raise MissingDecoderError(f"is compressed as {codec}, which needs a decoder. {dicom.INSTALL_CODECS}")
    page = Decoded(is_inverted=file.is_inverted, pages=file.frames, patient=file.patient)
    if not file.is_grey:
        return replace(page, ready=Image.fromarray(file.colours()))
    values = file.values()
    if not ignore_window:
        if (windowed := file.windowed(values)) is not None:
            return replace(page, ready=_grey_picture(to_greys(windowed, 0, 1), file.is_inverted))
        if file.is_plain_grey:
            return replace(page, ready=_grey_picture(to_greys(values, 0, 255), file.is_inverted))
    return replace(page, values=values, levels=levels_of(values, None))


def _grey_picture(greys: np.ndarray, is_inverted: bool) -> Image.Image:
    return Image.fromarray(255 - greys if is_inverted else greys).convert("RGB")
