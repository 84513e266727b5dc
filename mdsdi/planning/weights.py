"""Which weights a setting names today, by their content."""

import re
from functools import cache
from pathlib import Path

from mdsdi.spec.paths import user_path
from mdsdi.spec.runs import HUB_WEIGHTS_FILE, hub_revision
from mdsdi.util.errors import UserError, nearest
from mdsdi.util.files import file_digest

HUB_SECONDS = 5


def weights_digest(weights: str | None, key: str = "resnet.weights") -> str | None:
    """The SHA-256 of a file or of a Hub model. None for a torchvision name, or a model that is out of reach."""
    if weights is None or re.fullmatch(r"none|DEFAULT|IMAGENET1K_V\d", weights):
        return None
    if weights.endswith(".safetensors"):
        file = user_path(weights)
        if not file.is_file():
            raise UserError(f"{key} is {weights}, and there is no such file. Correct the path.")
        return _file_digest(file.resolve(), file.stat().st_mtime_ns)
    if not re.fullmatch(r"[\w.-]+/[\w.-]+(@[\w./-]+)?", weights):
        choices = ["IMAGENET1K_V1", "IMAGENET1K_V2", "none", "OWNER/HUB_MODEL", "FILE.safetensors"]
        raise UserError(f"{key} is '{weights}'. {nearest(weights, choices)}")
    return _hub_digest(weights)


@cache
def _file_digest(file: Path, _modified: int) -> str:
    return file_digest(file)


@cache
def _hub_digest(weights: str) -> str | None:
    """As the Hub has it now, and else as it was downloaded."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    repository, revision = hub_revision(weights)
    try:
        etag = get_hf_file_metadata(
            hf_hub_url(repository, HUB_WEIGHTS_FILE, revision=revision), timeout=HUB_SECONDS
        ).etag
    except Exception:  # the Hub's client raises many unrelated types
        etag = None
    if etag and len(etag) == 64:  # that of a large file is its SHA-256
        return etag
    cached = try_to_load_from_cache(repository, HUB_WEIGHTS_FILE, revision=revision)
    return file_digest(Path(cached)) if isinstance(cached, str) else None
