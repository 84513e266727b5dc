"""The head phase as a linear probe, which is the same whatever rate, decay and dropout the run goes on with."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mdsdi.methods.base import Method
from mdsdi.models.backbone import Backbone


@contextmanager
def probing(method: Method[Any], lr: float) -> Iterator[None]:
    groups = [group for optimizer in method.optimizers.values() for group in optimizer.param_groups]
    own = [{key: group[key] for key in ("lr", "weight_decay") if key in group} for group in groups]
    dropouts = [module.dropout for module in method.modules() if isinstance(module, Backbone)]
    probe = {"lr": lr, "weight_decay": 0.0}
    for group, values in zip(groups, own, strict=True):
        group.update({key: probe[key] for key in values})
    for dropout in dropouts:
        dropout.eval()
    try:
        yield
    finally:
        for group, values in zip(groups, own, strict=True):
            # A value that the method has just set itself stays.
            group.update({key: value for key, value in values.items() if group[key] == probe[key]})
        for dropout in dropouts:
            dropout.train()
