"""What defines a run, and what a finished one reports."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from mdsdi.code_digest import code_digest
from mdsdi.config import Training
from mdsdi.files import digest
from mdsdi.methods import lookup
from mdsdi.records import read_record

RESULT_FILE = "result.json"
MODEL_FILE = "model.safetensors"
PREDICTIONS_FILE = "predictions.safetensors"
FEATURES_FILE = "features.safetensors"
METHOD_FILE = "method.py"
# The result comes last: where it exists, the others are complete.
RUN_FILES = (MODEL_FILE, PREDICTIONS_FILE, FEATURES_FILE, METHOD_FILE, RESULT_FILE)


@dataclass(frozen=True)
class BackboneSpec:
    """The network and the budget. `arch` is "convnet" or a value of `resnet.arch`."""

    arch: str
    lr: float
    batch_size: int
    steps: int
    validate_every: int
    weight_decay: float
    image_size: int
    width: int | None = None
    weights: str | None = None
    weights_sha256: str | None = None
    dropout: float = 0.0

    @property
    def kind(self) -> str:
        return "convnet" if self.arch == "convnet" else "resnet"


@dataclass(frozen=True)
class RunSpec:
    """Everything but the images that decides a run's result. No `test_env` trains on all domains."""

    dataset: str
    test_env: str | None
    method: str
    seed: int
    settings: dict[str, Any]
    backbone: BackboneSpec
    training: Training
    validation_fraction: float
    oracle: bool
    code: str

    @cached_property
    def identity(self) -> str:
        return digest(asdict(self))

    def key(self, data_fingerprint: str) -> str:
        """The run's name in the store."""
        return digest([self.identity, data_fingerprint])


def training_code(method: str, method_file: Path | None) -> str:
    return code_digest("mdsdi.training.run", lookup.source_file(method, method_file))


@dataclass(frozen=True)
class Validation:
    """One checkpoint on the sources' validation images. Accuracies are in percent everywhere."""

    step: int
    accuracy: float
    loss: float
    held_out_accuracy: float | None = None


@dataclass(frozen=True)
class RunResult:
    """result.json. It holds no time or host name, so the same run always gives the same file."""

    key: str
    spec: RunSpec
    status: Literal["finished", "diverged"]
    classes: list[str]
    sources: list[str]
    history: list[Validation]
    curves: dict[str, list[tuple[int, float]]]
    environment: dict[str, str]
    diverged_at: int | None = None
    selected_step: int | None = None
    validation_accuracy: float | None = None
    validation_loss: float | None = None
    test_accuracy: float | None = None
    test_images: int = 0

    @property
    def summary(self) -> str:
        if self.status == "diverged":
            return f"diverged at step {self.diverged_at}: the loss was not finite. Try a lower learning rate."
        held_out = "" if self.test_accuracy is None else f", held-out {self.test_accuracy:.1f}%"
        return f"step {self.selected_step} selected, validation {self.validation_accuracy:.1f}%{held_out}"


def read_result(folder: Path) -> RunResult:
    return read_record(folder / RESULT_FILE, "run", RunResult)
