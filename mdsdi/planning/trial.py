"""One step of a user's own method on a toy problem, so that a slip shows before anything trains."""

import traceback
from pathlib import Path
from typing import Any

import torch

from mdsdi.errors import UserError, listed
from mdsdi.methods import lookup
from mdsdi.methods.base import Batch, Method, Task
from mdsdi.models.backbone import Backbone
from mdsdi.models.convnet import convnet
from mdsdi.settings import parse
from mdsdi.spec.runs import RunSpec

# Any other error may come of the toy's shapes, which a sound method is free to refuse.
SLIPS = (AttributeError, NameError, TypeError)


def try_one_step(spec: RunSpec, file: Path) -> None:
    cls, settings_class = lookup.method_class(spec.method, file)
    if cls.loss is Method.loss and cls.update is Method.update:
        raise UserError(f"In {file}, {cls.__name__} must define loss(self, batch, step) or update(self, batch, step).")
    settings = parse(settings_class, spec.settings, spec.method)
    sources = max(3, settings.min_sources)
    rows = max(4, settings.min_batch_size)
    task = Task(2, sources, 3, spec.backbone.lr, 0.0, lambda channels: Backbone(*convnet(channels, 8)))
    with torch.random.fork_rng(devices=[]):
        batch = Batch(torch.rand(sources * rows, 3, 8, 8), torch.arange(sources * rows) % 2, sources)
        try:
            method = cls(task, settings)
            method.update(batch, 0)
            method.eval()(batch.images)
        except SLIPS as error:
            frames = list(traceback.walk_tb(error.__traceback__))
            lines = [line for frame, line in frames if frame.f_code.co_filename == str(file.absolute())]
            place = f"{file}, line {lines[-1]}" if lines else str(file)
            hint = _what_exists(frames[-1][0].f_locals.get("self", getattr(error, "obj", None)), error)
            raise UserError(f"{place}, in a trial step: {type(error).__name__}: {error}.{hint}") from error
        except Exception:
            return


def _what_exists(owner: Any, error: Exception) -> str:
    if isinstance(getattr(error, "obj", None), Batch):
        return " A batch has images, labels, sources, domains, by_domain and domain_losses."
    if isinstance(error, AttributeError) and isinstance(owner, Method):
        parts = [*dict(owner.named_children()), *dict(owner.named_buffers(recurse=False)), "task", "settings"]
        return f" Its parts are: {listed(parts, None)}."
    return ""
