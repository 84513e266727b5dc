"""What a pretrained model brings with it: its architecture, normalisation and input size."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from mdsdi.spec.backbone_config import IMAGENET_MEAN, IMAGENET_STD, PAPER_WEIGHTS, TIMM_PREFIX, is_transformers
from mdsdi.spec.hub_models import CONFIG_FILE, PREPROCESSOR_FILE, model_file
from mdsdi.util.errors import UserError, nearest, require_library

USUAL_SIZE = 224
# These say nothing of what the network computes, and the labels run to a thousand lines.
INCIDENTAL = ("id2label", "label2id", "transformers_version", "_name_or_path", "architectures", "auto_map")


def completed(network: dict[str, Any], section: str) -> dict[str, Any]:
    """A backbone's section with what its model supplies. ImageNet's normalisation is left unsaid."""
    arch, weights = network["arch"], network["weights"]
    size, mean, std, found = USUAL_SIZE, IMAGENET_MEAN, IMAGENET_STD, {}
    if is_transformers(arch):
        require_library("transformers", f"{section}.arch {arch}")
        if weights not in (None, PAPER_WEIGHTS, "none"):
            raise UserError(f"{section}.arch {arch} brings its own weights. Remove {section}.weights, or write `none`.")
        size, mean, std = _preprocessing(arch)
        found = {"architecture": _architecture(arch), "weights": "none" if weights == "none" else arch}
    elif arch.startswith(TIMM_PREFIX):
        name = arch.removeprefix(TIMM_PREFIX)
        size, mean, std, own_weights = _timm_defaults(name, weights or "", section)
        found = {"weights": own_weights if weights in (None, PAPER_WEIGHTS) and own_weights else weights}
    if weights != "none" and (mean, std) != (IMAGENET_MEAN, IMAGENET_STD):
        found |= {"mean": mean, "std": std}
    return network | {"image_size": network["image_size"] or size, "weights": weights or PAPER_WEIGHTS} | found


def _read(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError):
        raise UserError(f"{file} is not a JSON object. Fetch the model again.") from None


@cache
def _architecture(arch: str) -> str:
    from transformers import CONFIG_MAPPING

    config = _read(model_file(arch, CONFIG_FILE))
    if "vision_config" in config:  # of a model with several towers, such as CLIP
        config = config["vision_config"] | {"model_type": f"{config.get('model_type')}_vision_model"}
    if config.get("model_type") not in CONFIG_MAPPING:
        raise UserError(
            f"{arch} is no vision model that transformers knows, and mdsdi runs no code from the Hub. "
            f"Use one such as facebook/dinov2-small; name a timm model as {TIMM_PREFIX}NAME."
        )
    return json.dumps({key: value for key, value in config.items() if key not in INCIDENTAL}, sort_keys=True)


@cache
def _preprocessing(arch: str) -> tuple[int, tuple[float, ...], tuple[float, ...]]:
    given = _read(model_file(arch, PREPROCESSOR_FILE))
    size = (given.get("do_center_crop", True) and given.get("crop_size")) or given.get("size") or USUAL_SIZE
    side = size.get("height") or size.get("shortest_edge") or USUAL_SIZE if isinstance(size, dict) else size
    if not given.get("do_normalize", True):
        return side, (0.0,) * 3, (1.0,) * 3
    return side, tuple(given.get("image_mean", IMAGENET_MEAN)), tuple(given.get("image_std", IMAGENET_STD))


@cache
def _timm_defaults(name: str, weights: str, section: str) -> tuple[int, tuple[float, ...], tuple[float, ...], str]:
    """Those of the named weights, where timm knows them, and else of the architecture."""
    require_library("timm", f"{section}.arch {TIMM_PREFIX}{name}")
    import timm

    architecture = name.partition(".")[0]
    tagged = timm.list_pretrained(f"{architecture}.*") if timm.is_model(architecture) else None
    if tagged is None or (name != architecture and name not in tagged):
        raise UserError(f"{section}.arch: timm has no model '{name}'. {nearest(name, tagged or timm.list_models())}")
    of_weights = weights.removeprefix("timm/").partition("@")[0]
    defaults = timm.get_pretrained_cfg(of_weights if of_weights in tagged else name)
    if defaults is None:
        return USUAL_SIZE, IMAGENET_MEAN, IMAGENET_STD, ""
    # Without a tag the choice of weights would be timm's, and could change with its version.
    hub_id = defaults.hf_hub_id if name != architecture else ""
    return defaults.input_size[-1], tuple(defaults.mean), tuple(defaults.std), hub_id or ""
