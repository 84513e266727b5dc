"""Images laid out as <domain>/<class>/<image>."""

import os
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from mdsdi.data.example import Example, Source
from mdsdi.data.images import IMAGE_SUFFIXES
from mdsdi.util.errors import UserError, listed
from mdsdi.util.files import digest

CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")
# Pictures that cannot be read. Passing over them silently, like notes, would lose data.
UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".dcm", ".dng", ".cr2", ".nef", ".svg", ".psd")


def visible_files(folder: Path, _above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Every file's path from `folder`, in order, following links and leaving out hidden files and clutter."""
    real = os.path.realpath(folder)
    if real in _above:
        return
    with os.scandir(folder) as found:
        entries = sorted(found, key=lambda entry: entry.name)
    for entry in entries:
        if entry.name.startswith(".") or entry.name in CLUTTER:
            continue
        if entry.is_dir():
            yield from (f"{entry.name}/{name}" for name in visible_files(folder / entry.name, _above | {real}))
        else:
            yield entry.name


def is_image(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES


def tidy(name: str) -> str:
    """One spelling for a name: macOS splits accents off their letters, and a name may not be UTF-8."""
    return unicodedata.normalize("NFC", name.encode(errors="surrogateescape").decode(errors="replace")).strip()


def read_folder(root: Path, origin: str) -> Source:
    names = list(visible_files(root))
    images = [name.split("/") for name in names if is_image(name)]
    # An unpacked archive often wraps the domains in one more folder.
    wrappers = 0
    while images and all(len(parts) > wrappers + 3 and parts[wrappers] == images[0][wrappers] for parts in images):
        wrappers += 1
    examples = [
        Example(
            tidy(parts[wrappers]), tidy(parts[wrappers + 1]), tidy("/".join(parts[wrappers:])), root.joinpath(*parts)
        )
        for parts in images
        if len(parts) >= 3
    ]
    if not examples:
        found = f"Its images lie too high, such as {'/'.join(images[0])}" if images else "It has no image files"
        raise UserError(f"{root} is not laid out as <domain>/<class>/<image>. {found}.")
    left_out = {
        "outside any <domain>/<class> folder": ["/".join(parts) for parts in images if len(parts) < 3],
        "in formats that cannot be read": [name for name in names if name.lower().endswith(UNSUPPORTED_SUFFIXES)],
    }
    notes = [f"Left out {len(files)} image(s) {why}: {listed(files, 3)}." for why, files in left_out.items() if files]
    return Source(origin, examples, len(examples), notes)


def stamp(paths: Iterable[str | Path]) -> str:
    """A digest that changes when one of these files is added, removed or written, without reading any."""

    def state(path: str | Path) -> object:
        try:
            status = os.stat(path)
        except FileNotFoundError:
            return None
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    return digest([(os.path.abspath(path), state(path)) for path in paths])


def folder_stamp(root: Path, images_only: bool = False) -> str:
    return stamp(os.path.join(root, name) for name in visible_files(root) if not images_only or is_image(name))
