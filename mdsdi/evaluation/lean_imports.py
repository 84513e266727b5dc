"""Importing a saved model's network without what transformers would bring along for other work."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from mdsdi.planning.pretrained import TESTED_FAMILIES
from mdsdi.spec.records import HEADER_KEY
from mdsdi.spec.runs import MODEL_FILE

# transformers imports each of these if it is installed: for detection losses, image processors, sharding and GPUs.
UNUSED = ("accelerate", "kernels", "scipy", "sklearn", "torchvision", "triton")


def import_network_alone(model: Path) -> None:
    """Only for a process that does nothing else, since transformers goes on believing that those are absent."""
    family = _family(model if model.is_file() else model / MODEL_FILE)
    if family not in TESTED_FAMILIES:
        return
    with _hidden([name for name in UNUSED if name not in sys.modules]), suppress(ModuleNotFoundError):
        import transformers

        transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[family]]


def _family(file: Path) -> str | None:
    """None also for a file that is missing or damaged, which is said when it is loaded."""
    try:
        with safe_open(file, framework="numpy") as stored:
            architecture = json.loads(stored.metadata()[HEADER_KEY])["spec"]["backbone"]["architecture"]
        return str(json.loads(architecture)["model_type"])
    except (OSError, SafetensorError, KeyError, TypeError, ValueError):
        return None


@contextmanager
def _hidden(libraries: list[str]) -> Iterator[None]:
    sys.modules.update(dict.fromkeys(libraries))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in libraries:
            del sys.modules[name]
