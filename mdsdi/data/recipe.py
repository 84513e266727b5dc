"""What a dataset is made from: the part of params.yaml that its download stage uses."""

from dataclasses import dataclass
from pathlib import Path

from mdsdi.errors import UserError
from mdsdi.settings import added, keyed_values
from mdsdi.spec.catalogue import CATALOGUE
from mdsdi.spec.config import Config
from mdsdi.spec.data_config import OwnDataset
from mdsdi.spec.identity import dataset_code
from mdsdi.spec.paths import user_path
from mdsdi.util.files import digest


@dataclass(frozen=True)
class Recipe:
    name: str
    own: OwnDataset | None
    root: str | None
    digits: str | None
    skip_unreadable: bool
    max_megapixels: float
    max_unpacked_gb: float
    code: str
    reading: OwnDataset | None = added(None)
    needs_classes: bool = added(True)

    @property
    def key(self) -> str:
        """The dataset's name in the store."""
        return f"{self.name}-{digest(keyed_values(self))}"

    @property
    def section(self) -> str:
        """Where params.yaml says how to read it."""
        return f"own_datasets.{self.name}" if self.own else f"data.reading.{self.name}"

    @property
    def root_path(self) -> Path | None:
        return user_path(self.root) if self.root else None


def recipe_for(config: Config, name: str) -> Recipe:
    data = config.data
    own = config.own_datasets.get(name)
    if data.root and not user_path(data.root).is_dir():
        raise UserError(f"data.root is {data.root}, which is no folder. Correct it, or set it to null.")
    return Recipe(
        name=name,
        own=own,
        root=None if own else data.root,
        digits=config.grid.digits if not own and CATALOGUE[name].digits else None,
        skip_unreadable=data.skip_unreadable,
        max_megapixels=data.max_megapixels,
        max_unpacked_gb=data.max_unpacked_gb,
        code=dataset_code(),
        reading=data.reading_of(name),
    )
