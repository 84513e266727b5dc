"""Bringing a dataset into the store, once."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from filelock import FileLock

from mdsdi.data.digits import BUILDERS
from mdsdi.data.example import Example, Source
from mdsdi.data.mnist import SIDE
from mdsdi.data.recipe import Recipe
from mdsdi.data.sources import open_source, source_stamp
from mdsdi.data.stored import IMAGES_FILE, INDEX_FILE, INFO_FILE, NO_GROUP, DatasetInfo
from mdsdi.data.survey import Survey
from mdsdi.spec.records import read_json, write_arrays, write_json, write_record
from mdsdi.store import Store
from mdsdi.util.errors import UserError, warn
from mdsdi.util.files import atomic, digest, remove, remove_drafts

STAMP_FILE = "stamp.json"
BATCH_BYTES = 32 << 20
MOST_NAMED = 20
ImageNames = tuple[str, str, str | None]


def dataset_folder(store: Store, recipe: Recipe) -> Path:
    return store.root / "datasets" / recipe.key / "dataset"


def ensure_dataset(store: Store, recipe: Recipe) -> Path:
    """The dataset's folder in the store, made anew if the files behind it changed."""
    folder, stamp = dataset_folder(store, recipe), source_stamp(recipe)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.parent / "lock"):
        if (folder / STAMP_FILE).exists() and read_json(folder / STAMP_FILE, "stamp")["stamp"] == stamp:
            return folder
        remove_drafts(folder.parent)
        work = store.root / "downloads" / recipe.key
        try:
            with atomic(folder) as draft:
                draft.mkdir()
                info = write_dataset(recipe, open_source(recipe, work), draft)
                write_json(draft / STAMP_FILE, "stamp", {"stamp": stamp})
        finally:
            remove(work / "unpacked")
        remove(work)  # finished downloads outlive a failure, and no more
    for note in info.notes:
        warn(f"{recipe.name}: {note}")
    return folder


def write_dataset(recipe: Recipe, source: Source, folder: Path) -> DatasetInfo:
    survey = Survey(recipe, source)
    rows, fingerprint = _write_images(survey.sound_examples(not recipe.skip_unreadable), folder / IMAGES_FILE)
    if errors := survey.errors():
        more = f" `mdsdi data check` lists all {len(errors):,}." if len(errors) > MOST_NAMED else ""
        fix = "".join(f" {advice}" for advice in survey.advice())
        raise UserError(f"The dataset '{recipe.name}' cannot be used. {' '.join(errors[:MOST_NAMED])}{more}{fix}")
    if survey.merged:
        rows = [(domain, survey.merged.get(label, label), group) for domain, label, group in rows]
        fingerprint = digest([fingerprint, survey.merged])
    domains, departures = survey.domains, survey.departures()
    info = DatasetInfo(
        name=recipe.name,
        title=survey.benchmark.title if survey.benchmark else recipe.name,
        origin=source.origin,
        classes=survey.classes,
        domains=domains,
        sizes={domain: survey.counts[name].total() for domain, name in domains.items()},
        digit_shape=[BUILDERS[recipe.name][1], SIDE, SIDE] if recipe.digits else None,
        as_published=bool(survey.benchmark) and not departures,
        notes=departures + survey.observations(),
        fingerprint=fingerprint,
    )
    write_arrays(folder / INDEX_FILE, "index", _index(rows, info))
    write_record(folder / INFO_FILE, "dataset", info)
    return info


def _write_images(examples: Iterable[tuple[Example, bytes]], file: Path) -> tuple[list[ImageNames], str]:
    """Stream the bytes, as they are, into Arrow. Returns each row's names, and a digest of it all."""
    import datasets
    from datasets.arrow_writer import ArrowWriter

    text = datasets.Value("string")
    features = datasets.Features(image=datasets.Image(decode=False), domain=text, label=text, group=text)
    rows: list[ImageNames] = []
    fingerprint, waiting = hashlib.sha256(), 0
    with file.open("wb") as stream, ArrowWriter(features=features, stream=stream, writer_batch_size=1000) as writer:
        for example, content in examples:
            rows.append((example.domain, example.label, example.group))
            fingerprint.update(json.dumps([*rows[-1], len(content)]).encode() + content)
            image = {"bytes": content, "path": example.name}
            writer.write({"image": image, "domain": example.domain, "label": example.label, "group": example.group})
            waiting += len(content)
            if waiting > BATCH_BYTES:
                writer.write_examples_on_file()
                waiting = 0
        writer.finalize()
    return rows, fingerprint.hexdigest()[:20]


def _index(rows: list[ImageNames], info: DatasetInfo) -> dict[str, np.ndarray]:
    def numbered(names: Iterable[str]) -> dict[str | None, int]:
        return {name: number for number, name in enumerate(names)}

    domains, classes = numbered(info.domains.values()), numbered(info.classes)
    groups = numbered(sorted({group for _, _, group in rows if group}))
    table = [(domains.get(d, len(domains)), classes[label], groups.get(g, NO_GROUP)) for d, label, g in rows]
    return dict(zip(("domain", "label", "group"), np.array(table, np.int32).T, strict=True))
