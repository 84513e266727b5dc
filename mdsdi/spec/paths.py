"""Where a pipeline project keeps things. dvc.yaml names the same paths."""

import os
from collections.abc import Iterable
from pathlib import Path

PARAMS = Path("params.yaml")
INPUTS = Path("data/inputs")
PLAN = Path("data/plan")
SWEPT = Path("data/swept.json")
DATASETS = Path("data/datasets")
SPLITS = Path("data/splits")
MODELS = Path("data/models")
RESULTS = Path("data/results")
RECOMMENDED = Path("data/recommended")
LIVE = Path("dvclive")
METRICS = Path("metrics")
RECORDS = Path("records")
# No dataset's name starts with an underscore.
RECORDED_CELLS = RESULTS / "_records.json"
FROM_SOURCES = "from+"


def sources_env(sources: Iterable[str]) -> str:
    """What stands in a path for the held-out domain, where several are held out."""
    return FROM_SOURCES + "+".join(sources)


def checkout() -> Path:
    """The real project, also while `dvc exp run --temp` works in a copy of it."""
    return Path(os.environ.get("DVC_ROOT") or Path.cwd())


def user_path(text: str) -> Path:
    """A path from params.yaml. What git ignores is absent from a temporary copy, so look in the checkout too."""
    path = Path(text).expanduser()
    real = checkout() / path
    if checkout() == Path.cwd() or path.is_file() or not real.exists():
        return path
    return real  # also for a folder that the copy has, for git may ignore some of its files


def split_file(dataset: str, test_env: str, seed: int) -> Path:
    # A train stage knows only "dataset/domain", so each held-out domain has a link to its dataset's one split.
    return SPLITS / dataset / test_env / f"seed{seed}.safetensors"
