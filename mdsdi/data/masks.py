"""Segmentation masks that lie among the pictures."""

import json
import posixpath
import re
from collections.abc import Sequence

from mdsdi.data.layout import IMAGE_FOLDERS
from mdsdi.spec.data_config import to_type
from mdsdi.util.errors import listed

_WORDS = r"masks?|segs?|segmentations?|gt|ground[_ -]?truths?|labels?|annotations?"
MASK_FOLDER = re.compile(_WORDS, re.IGNORECASE)
# NAME_mask, NAME_mask_1 and mask_NAME.
_SUFFIXED = re.compile(rf"(.+?)([_. -](?:{_WORDS}))(?:([_ -]?)\d+)?", re.IGNORECASE)
_PREFIXED = re.compile(rf"((?:{_WORDS})[_ -])(.+)", re.IGNORECASE)
PICTURE_FOLDERS = IMAGE_FOLDERS | {"image", "img"}


def find_masks(names: Sequence[str]) -> dict[str, str]:
    """The images that are named as another one's mask, each with a pattern for `exclude` that matches its kind."""
    stems = {posixpath.splitext(name)[0] for name in names}
    folders = {posixpath.dirname(name) for name in names}
    beside_pictures = {posixpath.dirname(f) for f in folders if posixpath.basename(f).lower() in PICTURE_FOLDERS}
    masks = {}
    for name in names:
        folder, stem = posixpath.split(posixpath.splitext(name)[0])
        above, folder_name = posixpath.split(folder)
        if MASK_FOLDER.fullmatch(folder_name) and (above in beside_pictures or posixpath.join(above, stem) in stems):
            masks[name] = f"{folder_name}/*"
        elif (found := _SUFFIXED.fullmatch(stem)) and posixpath.join(folder, found[1]) in stems:
            masks[name] = f"*{found[2]}.*" if found[3] is None else f"*{found[2]}{found[3]}[0-9]*"
        elif (found := _PREFIXED.fullmatch(stem)) and posixpath.join(folder, found[2]) in stems:
            masks[name] = f"{found[1]}*"
    return masks


def without_masks(masks: dict[str, str], excluded: Sequence[str], section: str) -> str:
    """A sentence that names the masks, and the option that leaves them out as well as what is `excluded` already."""
    option = to_type(section, "exclude", json.dumps([*excluded, *sorted(set(masks.values()))]))
    return f"{len(masks):,} image(s) look like masks: {listed(masks, 3)}. To read the rest without them: {option}"
