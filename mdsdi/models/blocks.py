"""Features from a vision transformer's last blocks, all from one forward pass."""

import json

import torch
from torch import Tensor, nn

from mdsdi.errors import UserError
from mdsdi.models.hub_vision import Pooled
from mdsdi.spec.runs import FINAL_NORMS, BackboneSpec


class LastBlocks(nn.Module):
    """Each block's class token and the mean of its patches, after the model's final normalisation."""

    def __init__(self, network: Pooled, spec: BackboneSpec) -> None:
        super().__init__()
        assert spec.blocks and spec.architecture
        config = network.model.config
        if spec.blocks > config.num_hidden_layers:
            raise UserError(
                f"frozen.blocks is {spec.blocks}, and {spec.arch} has {config.num_hidden_layers}. Lower it."
            )
        network.options["output_hidden_states"] = True
        self.network = network
        self.blocks = spec.blocks
        self.norm_name = FINAL_NORMS[json.loads(spec.architecture)["model_type"]]
        self.width: int = 2 * spec.blocks * config.hidden_size

    def forward(self, images: Tensor) -> Tensor:
        norm = self.network.model.get_submodule(self.norm_name)
        parts = []
        for tokens in map(norm, self.network.outputs(images).hidden_states[-self.blocks :]):
            parts += [tokens[:, 0], tokens[:, 1:].mean(1)]
        return torch.cat(parts, 1)
