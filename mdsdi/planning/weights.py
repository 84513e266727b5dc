"""Which weights a setting names today, by their content."""

import re
from functools import cache
from pathlib import Path

from mdsdi.errors import UserError, nearest
from mdsdi.spec.hub_models import HUB_NAME, WEIGHTS_FILE, other_form_of_weights, present_digest
from mdsdi.spec.paths import user_path
from mdsdi.util.files import file_digest, refuse_pointer


def weights_digest(weights: str | None, key: str = "resnet.weights") -> str | None:
    """The SHA-256 of a file or of a Hub model. None for a torchvision name, or a model that is out of reach."""
    if weights is None or re.fullmatch(r"none|DEFAULT|IMAGENET1K_V\d", weights):
        return None
    if weights.endswith(".safetensors") or user_path(weights).is_dir():
        file = user_path(weights) / WEIGHTS_FILE if user_path(weights).is_dir() else user_path(weights)
        if not file.is_file():
            if user_path(weights).is_dir() and (cause := other_form_of_weights(weights)):
                raise UserError(cause)
            raise UserError(f"{key} is {weights}, and there is no such file as {file}. Correct the path.")
        refuse_pointer(file)
        return _file_digest(file.resolve(), file.stat().st_mtime_ns)
    if not re.fullmatch(HUB_NAME, weights):
        choices = ["IMAGENET1K_V1", "IMAGENET1K_V2", "none", "OWNER/HUB_MODEL", "FILE.safetensors"]
        raise UserError(f"{key} is '{weights}'. {nearest(weights, choices)}")
    return _hub_digest(weights)


@cache
def _file_digest(file: Path, _modified: int) -> str:
    return file_digest(file)


_hub_digest = cache(present_digest)
