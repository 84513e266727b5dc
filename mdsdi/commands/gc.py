"""What a store holds that can go: in a project, what the grid no longer names; in the cache, everything."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mdsdi.data.prepare import STAMP_FILE
from mdsdi.data.recipe import recipe_for
from mdsdi.data.stored import DATASET_FILES
from mdsdi.planning.status import run_statuses
from mdsdi.spec.config import Config
from mdsdi.spec.identity import encoder_key
from mdsdi.spec.runs import read_result
from mdsdi.store import KEY, Slot, Store
from mdsdi.util.errors import UserError
from mdsdi.util.files import OPEN_FILES_ARE_LOCKED, remove, remove_drafts, remove_if_empty, size_on_disk
from mdsdi.util.locks import try_lock

FEATURE_FILES = ("part", "dataset", "rows", "texts", "encoder")
# What else the store keeps: its folders, and the files that we write in one. The store may be a folder in other use.
FOLDERS = {
    "dataset": (f"datasets/*-{KEY}", [f"dataset/{name}" for name in (STAMP_FILE, *DATASET_FILES)]),
    "features": (f"features/{KEY}", ["speed-*.json", *(f"{kind}-*.safetensors" for kind in FEATURE_FILES)]),
}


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
    named |= {slot.key for status in planned for _, slot in status.ingredients if slot}
    named |= {recipe_for(config, name).key for name in config.grid.datasets}
    for backbone in {status.run.spec.backbone for status in planned}:
        if backbone.kind == "frozen":
            named.add(encoder_key(backbone))
    return stored_items(store, but=named)


def stored_items(store: Store, but: Collection[str] = ()) -> list[Garbage]:
    """The store's runs, datasets and features, other than those of these names."""
    slots = [slot for slot in store.slots() if slot.key not in but]
    items = [Garbage(_describe(slot), size_on_disk(slot.folder), slot.discard) for slot in slots]
    for kind, (pattern, files) in FOLDERS.items():
        for folder in sorted(store.root.glob(pattern)):
            if folder.name not in but:
                items.append(Garbage(f"{kind} {folder.name}", size_on_disk(folder), partial(_discard, folder, files)))
    return items


def _describe(slot: Slot) -> str:
    try:
        spec = read_result(slot.folder).spec
    except (FileNotFoundError, UserError):
        return f"run {slot.key} ({slot.state})"
    return (
        f"run {slot.key}: {spec.dataset}/{spec.test_env} {spec.method} seed {spec.seed}, {spec.backbone.steps:,} steps"
    )


def _discard(folder: Path, files: list[str]) -> bool:
    with try_lock(folder / "lock") as free:
        if not free:
            return False
        remove_drafts(folder)
        for pattern in files:
            for file in list(folder.glob(pattern)):
                remove(file)
        if not OPEN_FILES_ARE_LOCKED:  # there, filelock removes it on release
            remove(folder / "lock")
    remove_if_empty(folder / "dataset", folder)
    return True
