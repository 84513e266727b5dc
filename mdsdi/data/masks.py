"""Segmentation masks that lie among the pictures."""

import posixpath
import re
from collections.abc import Sequence

from mdsdi.data.layout import IMAGE_FOLDERS
from mdsdi.spec.data_config import to_type
from mdsdi.util.errors import listed

_WORDS = r"masks?|segs?|segmentations?|gt|ground[_ -]?truths?|labels?|annotations?"
MASK_FOLDER = re.compile(_WORDS, re.IGNORECASE)
# NAME_mask, NAME_mask_1 and mask_NAME.
_SUFFIXED = re.compile(rf"(.+?)[_. -](?:{_WORDS})(?:[_ -]?\d+)?", re.IGNORECASE)
_PREFIXED = re.compile(rf"(?:{_WORDS})[_ -](.+)", re.IGNORECASE)
PICTURE_FOLDERS = IMAGE_FOLDERS | {"image", "img"}


def find_masks(names: Sequence[str]) -> list[str]:
    """The images that are named as another one's mask."""
    stems = {posixpath.splitext(name)[0] for name in names}
    folders = {posixpath.dirname(name) for name in names}
    beside_pictures = {posixpath.dirname(f) for f in folders if posixpath.basename(f).lower() in PICTURE_FOLDERS}
    masks = []
    for name in names:
        folder, stem = posixpath.split(posixpath.splitext(name)[0])
        above, folder_name = posixpath.split(folder)
        is_in_mask_folder = MASK_FOLDER.fullmatch(folder_name) and (
            above in beside_pictures or posixpath.join(above, stem) in stems
        )
        originals = (found[1] for pattern in (_SUFFIXED, _PREFIXED) if (found := pattern.fullmatch(stem)))
        if is_in_mask_folder or any(posixpath.join(folder, original) in stems for original in originals):
            masks.append(name)
    return masks


def masks_note(masks: list[str], section: str) -> list[str]:
    if not masks:
        return []
    option = to_type(section, "keep_masks", "true")
    return [f"Left out {len(masks):,} image(s) named as masks: {listed(masks, 3)}. If they are pictures: {option}"]
