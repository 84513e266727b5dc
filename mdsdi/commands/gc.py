"""What the store holds that the grid no longer names."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mdsdi.data.recipe import recipe_for
from mdsdi.planning.status import run_statuses
from mdsdi.spec.config import Config
from mdsdi.spec.runs import read_result
from mdsdi.store import Slot, Store
from mdsdi.util.errors import UserError
from mdsdi.util.files import remove, size_on_disk
from mdsdi.util.locks import try_lock


@dataclass(frozen=True)
class Garbage:
    """`discard` answers whether it went; what is being written stays."""

    description: str
    size: int
    discard: Callable[[], bool]


def find_garbage(config: Config, store: Store) -> list[Garbage]:
    planned = run_statuses(config, store)
    if absent := {status.stage.dataset for status in planned if status.slot is None}:
        raise UserError(
            f"A run's name depends on its images, and {', '.join(sorted(absent))} is not here, so the grid's runs "
            "cannot be told from the others. Run `dvc repro download` first."
        )
    named = {status.slot.key for status in planned if status.slot}
    garbage = [
        Garbage(_describe(slot), size_on_disk(slot.folder), slot.discard)
        for slot in store.slots()
        if slot.key not in named
    ]
    recipes = {recipe_for(config, name).key for name in config.grid.datasets}
    return garbage + [
        Garbage(f"dataset {folder.name}", size_on_disk(folder), partial(_discard_dataset, folder))
        for folder in sorted(store.root.glob("datasets/*"))
        if folder.name not in recipes
    ]


def _describe(slot: Slot) -> str:
    try:
        spec = read_result(slot.folder).spec
    except (FileNotFoundError, UserError):
        return f"run {slot.key} ({slot.state})"
    return (
        f"run {slot.key}: {spec.dataset}/{spec.test_env} {spec.method} seed {spec.seed}, {spec.backbone.steps:,} steps"
    )


def _discard_dataset(folder: Path) -> bool:
    with try_lock(folder / "lock") as free:
        if free:
            remove(folder)
        return free
