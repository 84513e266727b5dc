"""Which project has used what in a store, so that `mdsdi gc` in one removes nothing of another's."""

import os
from collections.abc import Iterable
from pathlib import Path

from mdsdi.spec.paths import checkout
from mdsdi.spec.records import read_json, write_json
from mdsdi.util.files import digest

PROJECTS = "projects"
PROJECT_FILE = "project.json"


def is_projects_own(store: Path) -> bool:
    return store.resolve() == checkout().resolve() / ".store"


def uses_folder(store: Path) -> Path:
    """This project's, with an empty file for each name. A project moves with its own store, and keeps that folder."""
    return store / PROJECTS / ("own" if is_projects_own(store) else digest(str(checkout().resolve())))


def note_use(store: Path, names: Iterable[str]) -> None:
    """`names` are the keys of runs, datasets or features."""
    folder = uses_folder(store)
    if not (folder / PROJECT_FILE).exists():
        write_json(folder / PROJECT_FILE, "project", {"path": str(checkout())})
    for name in names:
        if not (folder / name).exists():
            (folder / name).touch()


def uses_by_project(store: Path) -> dict[Path, set[str]]:
    """By each project's folder in the store."""
    return {file.parent: set(os.listdir(file.parent)) for file in store.glob(f"{PROJECTS}/*/{PROJECT_FILE}")}


def project_path(folder: Path) -> str:
    return str(read_json(folder / PROJECT_FILE, "project")["path"])
