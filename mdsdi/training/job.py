"""A run as it is handed to a worker."""

from dataclasses import dataclass
from pathlib import Path

from mdsdi.config import Compute
from mdsdi.runs import RunSpec
from mdsdi.store import Slot


@dataclass(frozen=True)
class Job:
    """Paths are absolute, and text so that a job is plain JSON. Without a split file the worker draws the split."""

    label: str
    spec: RunSpec
    compute: Compute
    store: str
    dataset: str
    fingerprint: str
    split_file: str | None = None
    method_file: str | None = None

    @property
    def slot(self) -> Slot:
        return Slot(Path(self.store), self.spec.key(self.fingerprint))

    @property
    def method_path(self) -> Path | None:
        return Path(self.method_file) if self.method_file else None
