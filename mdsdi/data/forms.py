"""Choosing how to read a folder: by its subfolders, by the lists in it, or by its metadata.csv."""

import os
from dataclasses import replace
from pathlib import Path

from mdsdi.data.example import Source
from mdsdi.data.folder import imageless_folders, is_image, left_out, read_folder, visible_files
from mdsdi.data.layout import LayoutError
from mdsdi.data.lists import anchor_of, find_lists, read_lists
from mdsdi.data.manifest import MissingColumnsError, read_manifest
from mdsdi.spec.data_config import FORMS, OwnDataset, to_type
from mdsdi.util.errors import UserError, listed

METADATA = "metadata.csv"


def metadata_files(root: Path, names: list[str]) -> list[Path]:
    """The highest first."""
    found = [name for name in names if os.path.basename(name).lower() == METADATA]
    return [root / name for name in sorted(found, key=lambda name: name.count("/"))]


def read_any_form(root: Path, origin: str, entry: OwnDataset, section: str) -> Source:
    if entry.layout not in (None, "lists", "metadata"):
        return read_folder(root, origin, None if entry.layout in FORMS else entry.layout, section)
    names = list(visible_files(root))
    tables = metadata_files(root, names)
    names_columns = entry != OwnDataset(entry.source, entry.backbone, revision=entry.revision, layout=entry.layout)
    if entry.layout == "metadata" or (not entry.layout and (entry.path_pattern or (tables and names_columns))):
        return _by_table(root, tables, entry, section)
    lists = find_lists(root, names, numbered=not entry.layout)
    if entry.layout == "lists":
        return _by_lists(root, names, lists, origin)
    try:
        by_folders = read_folder(root, origin, None, section)
    except LayoutError:
        if not lists and not tables:
            raise
        return _by_lists(root, names, lists, origin) if lists else _by_table(root, tables, entry, section)
    return _weigh_against_folders(by_folders, root, names, lists, entry, section)


def _weigh_against_folders(
    by_folders: Source, root: Path, names: list[str], lists: list[Path], entry: OwnDataset, section: str
) -> Source:
    """Lists win, unless they leave out much. A metadata.csv wins over folders that give a single domain."""
    domains, tables = {example.domain for example in by_folders.examples}, metadata_files(root, names)
    take_folders = f"To go by the folders alone: {to_type(section, 'layout', 'folders')}"
    try:
        usable = [file for file in lists if anchor_of(file, root)]
        by_lists = _by_lists(root, names, usable, by_folders.origin) if usable else None
    except UserError as error:
        raise UserError(f"{error} {take_folders}") from None
    remarks = []
    if stale := [file.name for file in lists if file not in usable]:
        remarks.append(f"Not used, since the images that they name are not here: {listed(stale, 3)}.")
    if by_lists:
        count, whole, covered = by_lists.total or 0, by_folders.total or 0, {e.domain for e in by_lists.examples}
        if len(domains) > 1 and (2 * count < whole or len(covered) < len(domains)):
            raise UserError(
                f"The layout is ambiguous: the folders hold {whole:,} images in {len(domains)} domains, and the lists "
                f"({listed((file.name for file in usable), 3)}) name {count:,} in {len(covered)}. Choose a reading.\n"
                f"  {take_folders}\n  To go by the lists: {to_type(section, 'layout', 'lists')}"
            )
        return replace(by_lists, remarks=by_lists.remarks + remarks)
    if tables and len(domains) == 1:
        try:
            return _by_table(root, tables, entry, section)
        except MissingColumnsError as error:
            raise UserError(f"{error}\n{take_folders}") from None
    if tables:
        remarks.append(f"{METADATA} was not used. To go by it: {to_type(section, 'layout', 'metadata')}")
    return replace(by_folders, remarks=by_folders.remarks + remarks)


def _by_table(root: Path, tables: list[Path], entry: OwnDataset, section: str) -> Source:
    if not tables:
        raise UserError(f"{root} holds no {METADATA}. Give the table's own path as the source.")
    if peers := [table for table in tables[1:] if len(table.parts) == len(tables[0].parts)]:
        raise UserError(f"There are several tables: {listed([tables[0], *peers], 3)}. Join them, or give one's path.")
    return read_manifest(tables[0], entry, section)


def _by_lists(root: Path, names: list[str], lists: list[Path], origin: str) -> Source:
    if not lists:
        raise UserError(f"{root} holds no list. Add a DOMAIN.txt for each domain, with lines of `path label`.")
    source = read_lists(lists, root, origin)
    taken, top = {str(example.image) for example in source.examples}, os.path.abspath(root)
    unlisted = [name for name in names if is_image(name) and os.path.join(top, os.path.normpath(name)) not in taken]
    list_folders = {file.relative_to(root).parts[0] for file in lists}
    others = [name for name in names if name.partition("/")[0] not in list_folders]
    return replace(source, notes=left_out(unlisted, "that no list names") + imageless_folders(others, 0))
