"""Datasets on the Hugging Face Hub, and local folders in their layout."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mdsdi.data.example import Example, Source
from mdsdi.data.fetch import UnavailableError, fetch
from mdsdi.data.folder import tidy
from mdsdi.spec.catalogue import Remote
from mdsdi.spec.data_config import OwnDataset
from mdsdi.util.errors import UserError, nearest

HUB_PREFIX = "hub:"


def download_repository(repository: str, revision: str | None, folder: Path) -> Path:
    """Fetch a dataset's files through our own downloader, which checks each against the Hub's SHA-256."""
    from huggingface_hub import HfApi, hf_hub_url
    from huggingface_hub.hf_api import RepoFile
    from huggingface_hub.utils import build_hf_headers

    api = HfApi(endpoint=os.environ.get("HF_ENDPOINT"))
    try:
        tree = list(api.list_repo_tree(repository, recursive=True, revision=revision, repo_type="dataset"))
    except Exception as error:  # the Hub's client raises many unrelated types
        raise UnavailableError(
            f"The Hub dataset {repository} could not be listed ({type(error).__name__}). "
            "Check the id, the network and, if it is private, `hf auth login`"
        ) from error
    files = [
        file
        for file in tree
        if isinstance(file, RepoFile) and not any(p.startswith(".") for p in Path(file.path).parts)
    ]
    if any(file.path.endswith(".parquet") for file in files):
        files = [file for file in files if file.path.endswith(".parquet") or file.path == "README.md"]
    for file in files:
        url = hf_hub_url(repository, file.path, repo_type="dataset", revision=revision, endpoint=api.endpoint)
        checksum = f"sha256:{file.lfs.sha256}" if file.lfs else None
        fetch(Remote(file.path.lstrip("/"), (url,), checksum), folder, build_hf_headers())
    return folder


def read_repository(folder: Path, entry: OwnDataset, origin: str) -> Source:
    """Pool every split. The image bytes pass through undecoded."""
    import datasets

    try:
        splits = list(datasets.load_dataset(str(folder.resolve()), streaming=True).values())
    except Exception as error:
        raise UnavailableError(f"`datasets` cannot read {origin}: {error}") from error
    columns = {
        "image_column": entry.image_column or "image",
        "domain_column": entry.domain_column,
        "label_column": entry.label_column,
    }
    if entry.group_column or "group" in (splits[0].features or {}):
        columns["group_column"] = entry.group_column or "group"
    for split in splits:
        for key, column in columns.items():
            if column not in (split.features or {}):
                raise UserError(
                    f"{origin} has no column '{column}'; set {key}. {nearest(column, split.features or {})}"
                )
    return Source(origin, (example for split in splits for example in _examples(split, list(columns.values()), origin)))


def _examples(split: Any, columns: list[str], origin: str) -> Iterator[Example]:
    import datasets

    def text(row: dict[str, Any], column: str) -> str | None:
        value, feature = row[column], split.features[column]
        if isinstance(feature, datasets.ClassLabel) and value is not None:
            value = feature.int2str(value) if value >= 0 else None
        return None if value is None else tidy(str(value))

    for number, row in enumerate(split.select_columns(columns).cast_column(columns[0], datasets.Image(decode=False))):
        image = row[columns[0]] or {}
        domain, label, *group = (text(row, column) for column in columns[1:])
        name = f"{split.split}/{number}"
        if not domain or not label:
            raise UserError(f"Row {name} of {origin} has no domain or no label. Use a copy without unlabelled rows.")
        content = image.get("bytes") or (Path(image["path"]) if image.get("path") else b"")
        yield Example(domain, label, name, content, group[0] if group else None)
