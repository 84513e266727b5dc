"""A run as it is handed to a worker."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mdsdi.spec.config import Compute
from mdsdi.spec.runs import RunSpec
from mdsdi.store import Slot, Store


@dataclass(frozen=True)
class Job:
    """Paths are absolute, and text so that a job is plain JSON. Without a split file the worker draws the split.

    Frozen features are kept in `store`, unless `feature_store` names another.
    """

    label: str
    spec: RunSpec
    compute: Compute
    store: str
    dataset: str
    fingerprint: str
    split_file: str | None = None
    method_file: str | None = None
    live_folder: str | None = None
    feature_store: str | None = None

    @cached_property
    def slot(self) -> Slot:
        return Store(Path(self.store)).slot_for(self.spec, self.fingerprint)

    @property
    def method_path(self) -> Path | None:
        return Path(self.method_file) if self.method_file else None

    @property
    def features(self) -> Store:
        return Store(Path(self.feature_store or self.store))
