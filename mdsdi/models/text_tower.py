"""A linear head from words alone, by the text tower of CLIP or SigLIP."""

import json
from collections.abc import Sequence

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F

from mdsdi.errors import UserError
from mdsdi.spec.hub_models import CONFIG_FILE, WEIGHTS_FILE, model_file
from mdsdi.spec.runs import BackboneSpec

TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"


def text_weights(backbone: BackboneSpec, texts: Sequence[str]) -> np.ndarray:
    """A row for each text, whose product with an image's features of length 1 is the model's own logit.

    CLIP projects the features before it scales them to length 1. That multiplies all of an image's logits by one
    factor, for which its usual value stands here.
    """
    import transformers
    from tokenizers import Tokenizer

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(**json.loads(model_file(backbone.arch, CONFIG_FILE).read_bytes()))
    state = safetensors.torch.load_file(model_file(backbone.arch, WEIGHTS_FILE))
    cls = transformers.MODEL_MAPPING[type(config)]
    model = cls.from_pretrained(None, config=config, state_dict=state, dtype=torch.float32).requires_grad_(False).eval()
    tokenizer = Tokenizer.from_file(str(model_file(backbone.arch, TOKENIZER_FILE)))
    length = config.text_config.max_position_embeddings
    tokenizer.enable_truncation(length)
    if config.model_type == "siglip":  # it reads the last position, and was trained on padded texts
        tokenizer.enable_padding(pad_id=tokenizer.token_to_id(_padding_token(backbone.arch)), length=length)
    # All of these models trained on lower case, and SigLIP 2's tokenizer leaves that to its caller.
    tokens = (torch.tensor([tokenizer.encode(text.lower()).ids]) for text in texts)
    rows = torch.cat([model.get_text_features(input_ids=ids).pooler_output for ids in tokens])
    weights = F.normalize(rows, dim=1) * model.logit_scale.exp()
    if hasattr(model, "visual_projection"):
        projection = model.visual_projection.weight
        weights = weights @ projection * projection.shape[1] ** 0.5 / projection.norm()
    return np.asarray(weights.numpy())


def _padding_token(arch: str) -> str:
    token = json.loads(model_file(arch, TOKENIZER_CONFIG_FILE).read_bytes()).get("pad_token")
    if not token:
        raise UserError(
            f"{TOKENIZER_CONFIG_FILE} of {arch} names no pad_token. Copy that file from the model's source."
        )
    return str(token["content"] if isinstance(token, dict) else token)
