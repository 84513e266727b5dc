"""A dataset's frozen features."""

import io
import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mdsdi.commands.configuration import Changes, dataset_cache, settings_with_source
from mdsdi.data.layout import LayoutError
from mdsdi.data.manifest import MissingColumnsError
from mdsdi.data.prepare import TooFewClassesError, ensure_dataset
from mdsdi.data.recipe import recipe_for
from mdsdi.data.stored import StoredDataset
from mdsdi.planning.params import parse_config
from mdsdi.planning.planner import Planner
from mdsdi.spec.config import merged
from mdsdi.spec.runs import BackboneSpec
from mdsdi.training import hardware
from mdsdi.training.features import ensure_features
from mdsdi.util.errors import UserError
from mdsdi.util.files import write_file

if TYPE_CHECKING:
    import pyarrow as pa

METADATA_KEY = "mdsdi"


class Embedded(NamedTuple):
    dataset: StoredDataset
    backbone: BackboneSpec
    features: np.ndarray


def embed_dataset(
    data: str,
    backbone: str | None = None,
    changes: Changes = None,
    params: Path | None = None,
    needs_classes: bool = True,
) -> Embedded:
    """From the cache that `mdsdi compare` uses too. `backbone` stands for `frozen.arch`."""
    values, name = settings_with_source(data, params, changes)
    values = merged(values, {"grid": {"photo_backbone": "frozen"}})
    if backbone:
        values = merged(values, {"frozen": {"arch": backbone}})
    config = parse_config(values)
    spec = Planner(config, "erm").spec(name, None, 0).backbone
    if spec.kind != "frozen":
        raise UserError(f"{name} is set to train on pixels, and has no frozen features. Give a folder of photos.")
    store = dataset_cache()
    recipe = recipe_for(config, name)
    try:
        folder = ensure_dataset(store, recipe)  # the copy that `compare` has too
    except (LayoutError, MissingColumnsError, TooFewClassesError):
        if needs_classes or not recipe.own:
            raise
        folder = ensure_dataset(store, replace(recipe, needs_classes=False))
    dataset = StoredDataset(folder)
    return Embedded(dataset, spec, ensure_features(store, dataset, spec, hardware.device_for(config.compute)))


def embed(
    data: str, out: Path | None, backbone: str | None = None, changes: Changes = None, params: Path | None = None
) -> "pa.Table":
    """`mdsdi embed`. A row for each image: path, domain, label, and the features as the backbone gives them."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    if out and out.is_dir():
        raise UserError(f"--out {out} is a folder. Give a file, such as {out / 'features.parquet'}.")
    dataset, spec, features = embed_dataset(data, backbone, changes, params, needs_classes=False)
    domains = list(dataset.info.domains.values())
    columns = {
        "path": dataset.names,
        "domain": [domains[domain] for domain in dataset.domains],
        "label": pa.array([dataset.info.classes[label] or None for label in dataset.labels], pa.string()),
        "features": pa.FixedSizeListArray.from_arrays(features.astype(np.float32).ravel(), features.shape[1]),
    }
    about = {"format": "mdsdi-parquet-features", "version": 1, "backbone": spec.arch, "image_size": spec.image_size}
    table = pa.table(columns, metadata={METADATA_KEY: json.dumps(about)})
    if out:
        pq.write_table(table, content := io.BytesIO())
        if out.exists() and out.read_bytes() != content.getvalue():
            raise UserError(f"{out} exists, and holds something else. Remove it, or choose another --out.")
        write_file(out, content.getvalue())
    return table
