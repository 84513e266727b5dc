"""The files of a pretrained model, on the Hub or in a folder. Only these three are ever fetched: no code, no pickle."""

import re
from pathlib import Path

from mdsdi.spec.paths import user_path
from mdsdi.util.errors import UserError
from mdsdi.util.files import file_digest

CONFIG_FILE = "config.json"
PREPROCESSOR_FILE = "preprocessor_config.json"
WEIGHTS_FILE = "model.safetensors"
HUB_NAME = r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?"
HUB_SECONDS = 5


def _split(name: str) -> tuple[str, str | None]:
    repository, _, revision = name.partition("@")
    return repository, revision or None


def held_file(name: str, file: str) -> Path | None:
    """From the folder of that name, or from the Hub's cache on this machine."""
    if user_path(name).is_dir():
        return user_path(name) / file if (user_path(name) / file).is_file() else None
    if not re.fullmatch(HUB_NAME, name):
        return None
    from huggingface_hub import try_to_load_from_cache

    repository, revision = _split(name)
    cached = try_to_load_from_cache(repository, file, revision=revision)
    return Path(cached) if isinstance(cached, str) else None


def model_file(name: str, file: str, sha256: str | None = None) -> Path:
    """`name` is a folder or OWNER/MODEL[@REVISION]. A held copy serves unless it differs from `sha256`."""
    if (held := held_file(name, file)) and (not sha256 or sha256 == file_digest(held)):
        return held
    if user_path(name).is_dir() or not re.fullmatch(HUB_NAME, name):
        problem = "changed since the runs were planned. Repeat the command" if held else "does not exist"
        raise UserError(
            f"{Path(name, file)} {problem}. A model is a folder as `save_pretrained` writes it, or a Hub id."
        )
    from huggingface_hub import hf_hub_download

    repository, revision = _split(name)
    try:
        fetched = Path(hf_hub_download(repository, file, revision=revision, etag_timeout=HUB_SECONDS))
    except Exception as error:  # the Hub's client raises many unrelated types
        raise UserError(
            f"The weights of {repository} are missing: could not fetch {file} from the Hub ({type(error).__name__}). "
            f"Check the id. Without a network, run `hf download {repository}"
            f"{f' --revision {revision}' if revision else ''} --local-dir DIR` on another machine and copy DIR here. "
            "Then give DIR as frozen.arch or resnet.arch (-S frozen.arch=DIR), or for a torchvision or timm "
            f"network give DIR/{WEIGHTS_FILE} as the section's weights; `none` is a random start."
        ) from error
    if sha256 and sha256 != file_digest(fetched):
        raise UserError(f"{name} changed on the Hub since the runs were planned. Repeat the command.")
    return fetched


def present_digest(name: str) -> str | None:
    """The SHA-256 of a model's weights: as the Hub has them now, else as they are held. None if out of reach."""
    held, (repository, revision) = held_file(name, WEIGHTS_FILE), _split(name)
    if not (user_path(name).is_dir() or (held and re.fullmatch(r"[0-9a-f]{40}", revision or ""))):
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        try:
            url = hf_hub_url(repository, WEIGHTS_FILE, revision=revision)
            if len(etag := get_hf_file_metadata(url, timeout=HUB_SECONDS).etag or "") == 64:
                return etag  # that of a large file is its SHA-256
        except Exception:  # offline, the held copy is what a run would use
            pass
    return file_digest(held) if held else None
