"""The tables that a folder holds: one at the top, or one in each split or site."""

import os
from pathlib import Path

from mdsdi.data.example import NO_SITE, Source
from mdsdi.data.folder import tidy
from mdsdi.data.layout import NEUTRAL
from mdsdi.data.manifest import ONE_HOT_TABLE, read_manifest
from mdsdi.spec.data_config import OwnDataset
from mdsdi.util.errors import UserError, listed

METADATA = "metadata.csv"
TABLE_NAMES = (METADATA, "metadata.jsonl", "metadata.tsv", ONE_HOT_TABLE)


def metadata_files(root: Path, names: list[str]) -> list[Path]:
    """The highest first."""
    found = [name for name in names if os.path.basename(name).lower() in TABLE_NAMES]
    return [root / name for name in sorted(found, key=lambda name: name.count("/"))]


def highest_tables(tables: list[Path]) -> list[Path]:
    """Of several in one folder, the first by `TABLE_NAMES`."""
    by_folder: dict[Path, Path] = {}
    for table in sorted(tables, key=lambda table: TABLE_NAMES.index(table.name.lower())):
        if len(table.parts) == len(tables[0].parts):
            by_folder.setdefault(table.parent, table)
    return sorted(by_folder.values())


def read_tables(root: Path, tables: list[Path], entry: OwnDataset, section: str) -> Source:
    """Pool them. Where one names no domain, its folder is the domain, unless that is a split."""
    if not tables:
        raise UserError(f"{root} holds no {METADATA}. Give the table's own path as the source.")
    if len(tables) == 1:
        return read_manifest(tables[0], entry, section)
    top = Path(os.path.commonpath(tables))
    examples = []
    notes = []
    remarks = [f"Pooled {len(tables)} tables: {listed((table.relative_to(top).as_posix() for table in tables), 3)}."]
    for table in tables:
        part = read_manifest(table, entry, section)
        folders = [tidy(name) for name in table.parent.relative_to(top).parts]
        site = "/".join(name for name in folders if name.lower() not in NEUTRAL) or NO_SITE
        for example in part.examples:
            domain = site if example.domain == NO_SITE else example.domain
            examples.append(example._replace(domain=domain, name="/".join([*folders, example.name])))
        notes += part.notes
        remarks += part.remarks
    examples.sort(key=lambda example: example[:3])
    return Source("manifests", examples, len(examples), notes, list(dict.fromkeys(remarks)))
