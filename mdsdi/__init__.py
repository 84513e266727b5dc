"""mDSDI and its baselines for domain generalization. Importing this package loads no torch."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mdsdi.errors import UserError
from mdsdi.util.version import __version__

if TYPE_CHECKING:
    from mdsdi.comparison.command import compare
    from mdsdi.evaluation.evaluate import evaluate
    from mdsdi.evaluation.prediction import Classifier
    from mdsdi.new_site.adapt import adapt
    from mdsdi.new_site.audit import audit
    from mdsdi.new_site.embed import embed
    from mdsdi.new_site.explain import explain
    from mdsdi.new_site.inspect import inspect
    from mdsdi.train_command import train

__all__ = [
    "UserError",
    "__version__",
    "adapt",
    "audit",
    "compare",
    "embed",
    "evaluate",
    "explain",
    "inspect",
    "load",
    "train",
]

_MODULE_OF_COMMAND = {
    "adapt": "new_site.adapt",
    "audit": "new_site.audit",
    "compare": "comparison.command",
    "embed": "new_site.embed",
    "evaluate": "evaluation.evaluate",
    "explain": "new_site.explain",
    "inspect": "new_site.inspect",
    "train": "train_command",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF_COMMAND:
        raise AttributeError(f"module 'mdsdi' has no attribute '{name}'")
    return getattr(import_module(f"mdsdi.{_MODULE_OF_COMMAND[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load(directory: str | Path, method_file: str | Path | None = None) -> "Classifier":
    """Open a trained model as a torch module in evaluation mode.

    A model of your own method also needs `method_file`: code is never run on a model's say-so.
    """
    from mdsdi.evaluation.prediction import load_classifier

    return load_classifier(Path(directory), Path(method_file) if method_file else None)
