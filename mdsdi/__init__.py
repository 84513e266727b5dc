"""mDSDI and its baselines for domain generalization. Importing this package loads no torch."""

from pathlib import Path
from typing import TYPE_CHECKING

from mdsdi.commands.notebook import compare, evaluate, train
from mdsdi.commands.site_notebook import adapt, audit, embed, inspect
from mdsdi.util.errors import UserError

if TYPE_CHECKING:
    from mdsdi.evaluation.prediction import Classifier

__all__ = ["UserError", "__version__", "adapt", "audit", "compare", "embed", "evaluate", "inspect", "load", "train"]
__version__ = "0.2.0"


def load(directory: str | Path, method_file: str | Path | None = None) -> "Classifier":
    """Open a trained model as a torch module in evaluation mode.

    A model of your own method also needs `method_file`: code is never run on a model's say-so.
    """
    from mdsdi.evaluation.prediction import load_classifier

    return load_classifier(Path(directory), Path(method_file) if method_file else None)
