"""Images to predict, which need no layout."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mdsdi.data.folder import passed_over, pictures_among, visible_files
from mdsdi.data.masks import find_masks
from mdsdi.util.errors import UserError, listed


class FoundImages(NamedTuple):
    """`notes` name what the folders hold besides, and are for the user."""

    files: list[Path]
    notes: list[str]


def find_images(paths: Sequence[Path]) -> FoundImages:
    """These files, and the images at any depth of these folders. No image is decoded."""
    files = list[Path]()
    unread = list[str]()
    masks = list[str]()
    for path in paths:
        if not path.exists():
            raise UserError(f"There is no image at {path}. Check the path.")
        if not path.is_dir():
            files.append(path)
            continue
        names = list(visible_files(path))
        pictures = pictures_among(path, names)
        others = [str(path / name) for name in sorted(set(names) - set(pictures))]
        if not pictures:
            raise UserError(" ".join([f"There is no image at {path}. Check the path.", *passed_over(others)]))
        files += [path / name for name in pictures]
        unread += others
        masks += [str(path / name) for name in find_masks(pictures)]
    notes = passed_over(unread)
    if masks:
        notes.append(f"{len(masks):,} image(s) look like masks, and are taken as pictures: {listed(masks, 3)}.")
    return FoundImages(files, notes)
