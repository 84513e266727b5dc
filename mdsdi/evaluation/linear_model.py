"""A linear head on frozen features of length 1, as a model that every command takes."""

from dataclasses import replace
from pathlib import Path

import torch

from mdsdi.evaluation.saved_model import ModelCard, write_model
from mdsdi.methods.shared.linear import LinearHead
from mdsdi.spec.config import Training

PROBE = "probe"


def linear_weights(head: LinearHead) -> dict[str, torch.Tensor]:
    return {"classifier.weight": torch.tensor(head.weight).float(), "classifier.bias": torch.tensor(head.bias).float()}


def write_linear_model(file: Path, like: ModelCard, head: LinearHead) -> None:
    """`like` is the card of any model on the same features. It gives the backbone and the classes."""
    spec = replace(
        like.spec,
        method=PROBE,
        settings={},
        training=Training(select_by=like.spec.training.select_by),
        helpers="",
        swad=None,
        recipe="",
        members=(),
    )
    write_model(file, replace(like, spec=spec), linear_weights(head))
