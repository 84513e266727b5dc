"""Pretrained weights. Any that cannot be had are an error, never a random start."""

from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from mdsdi.spec.backbone_config import TIMM_PREFIX
from mdsdi.spec.paths import user_path
from mdsdi.spec.runs import HUB_WEIGHTS_FILE, BackboneSpec, hub_revision
from mdsdi.util.errors import UserError, nearest
from mdsdi.util.files import file_digest

# The Hub's copies of torchvision's weights are timm/ARCH.TAG.
HUB_TAGS = {"IMAGENET1K_V1": "tv_in1k", "IMAGENET1K_V2": "tv2_in1k"}
OFFLINE_ADVICE = "Without a network, set resnet.weights to a .safetensors file, or to `none` for a random start."


def pretrained_state(backbone: BackboneSpec) -> dict[str, Tensor] | None:
    """The weights that `resnet.weights` names. Local caches are tried before the network."""
    weights = backbone.weights
    if weights is None or weights == "none":
        return None
    if weights.endswith(".safetensors"):
        if file_digest(user_path(weights)) != backbone.weights_sha256:
            raise UserError(f"{weights} changed since the runs were planned. Repeat the command.")
        return _read(user_path(weights))
    if "/" in weights:
        return _read(_hub_file(weights, backbone.weights_sha256))
    if backbone.arch.startswith(TIMM_PREFIX):
        raise UserError(
            f"resnet.weights is {weights}, a torchvision name, but resnet.arch is {backbone.arch}. "
            "Give a Hub id such as timm/resnet18.a1_in1k, a .safetensors file or `none`."
        )
    return _torchvision_state(backbone.arch, weights)


def _read(file: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(file)
    except SafetensorError as error:
        raise UserError(f"resnet.weights: {file} is no safetensors file ({error}). Fetch it again.") from None


def _cached_hub_file(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    repository, revision = hub_revision(name)
    cached = try_to_load_from_cache(repository, HUB_WEIGHTS_FILE, revision=revision)
    return Path(cached) if isinstance(cached, str) else None


def _hub_file(name: str, sha256: str | None = None) -> Path:
    from huggingface_hub import hf_hub_download

    if (cached := _cached_hub_file(name)) and (not sha256 or sha256 == file_digest(cached)):
        return cached
    repository, revision = hub_revision(name)
    try:
        file = Path(hf_hub_download(repository, HUB_WEIGHTS_FILE, revision=revision))
    except Exception as error:  # the Hub's client raises many unrelated types
        raise UserError(
            f"resnet.weights: could not fetch {HUB_WEIGHTS_FILE} of {name} from the Hub "
            f"({type(error).__name__}). Check the id. {OFFLINE_ADVICE}"
        ) from error
    if sha256 and sha256 != file_digest(file):
        raise UserError(f"{name} changed on the Hub since the runs were planned. Repeat the command.")
    return file


def _torchvision_state(arch: str, name: str) -> dict[str, Tensor]:
    import torchvision

    known = torchvision.models.get_model_weights(arch).__members__
    if name not in known:
        raise UserError(f"resnet.weights is '{name}', which {arch} lacks. {nearest(name, known)}")
    mirror = f"timm/{arch}.{HUB_TAGS[known[name].name]}"
    if cached := _cached_hub_file(mirror):
        return _read(cached)
    try:
        return dict(known[name].get_state_dict(check_hash=True, weights_only=True))
    except (OSError, RuntimeError) as error:
        try:
            return _read(_hub_file(mirror))
        except UserError:
            raise UserError(
                f"resnet.weights: could not fetch {name} for {arch} from torchvision ({error}), "
                f"nor {mirror} from the Hub. {OFFLINE_ADVICE}"
            ) from error
