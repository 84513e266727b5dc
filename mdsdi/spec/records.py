"""Stored files. Each names its format and version, none holds a pickle, and arrays carry a digest."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open

from mdsdi.errors import UserError
from mdsdi.util.files import refuse_pointer, write_file

DIGEST_KEY = "content_sha256"
# Datasets and splits are left out: DVC knows them by their bytes, which must stay as they are.
UNDIGESTED_KINDS = ("index", "split", "samples")
T = TypeVar("T")
Json = dict[str, Any]

# Raising a version obliges `unseal` to migrate every older one.
VERSIONS = {
    "calibration": 1,
    "checkpoint": 1,
    "dataset": 1,
    "embeddings": 1,
    "encoder": 1,
    "failure": 1,
    "features": 1,
    "figures": 1,
    "index": 1,
    "job": 1,
    "model": 1,
    "pixels": 1,
    "plan": 1,
    "predictions": 1,
    "progress": 1,
    "project": 1,
    "record": 1,
    "results": 1,
    "run": 1,
    "samples": 1,
    "sources": 1,
    "speed": 1,
    "split": 1,
    "stamp": 1,
}
# One key only: safetensors writes several in random order, which would change a file's hash.
HEADER_KEY = "mdsdi"


def content_digest(arrays: Mapping[str, np.ndarray], header: Mapping[str, Any]) -> str:
    """Of the header, and of each array's name, type, shape and values."""
    layout = {name: [array.dtype.name, array.shape] for name, array in arrays.items()}
    as_read = json.loads(json.dumps([header, layout]))  # keys that are numbers come back as text, in another order
    digest = hashlib.sha256(json.dumps(as_read, sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(np.ascontiguousarray(arrays[name]).reshape(-1).data)
    return digest.hexdigest()


def with_digest(kind: str, arrays: Mapping[str, np.ndarray], header: Mapping[str, Any]) -> dict[str, Any]:
    if kind in UNDIGESTED_KINDS:
        return dict(header)
    return {**header, DIGEST_KEY: content_digest(arrays, header)}


class DamagedFileError(UserError):
    def __init__(self, path: Path, why: object) -> None:
        super().__init__(
            f"{path} is damaged ({why}). Restore it from a copy, or move it away and repeat the command that made it."
        )
        self.why = why


def seal(kind: str, content: Mapping[str, Any], indent: int | None = None) -> str:
    """As JSON, under the name and version of its format."""
    sealed = {"format": f"mdsdi-{kind}", "version": VERSIONS[kind], **content}
    return json.dumps(sealed, indent=indent, allow_nan=False)


def unseal(kind: str, text: str | bytes, path: Path) -> Json:
    """The content of a sealed text, if it is of this format and no newer than we can read. `path` is for messages."""
    try:
        content = json.loads(text)
        found = content.pop("format")
        version = int(content.pop("version"))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedFileError(path, f"cut short, or not an mdsdi-{kind} file") from error
    if found != f"mdsdi-{kind}":
        raise DamagedFileError(path, f"it holds {found}, not mdsdi-{kind}")
    if version > VERSIONS[kind]:
        raise UserError(
            f"{path} has format version {version}, and this mdsdi reads up to {VERSIONS[kind]}. Upgrade mdsdi."
        )
    return content


def write_json(path: Path, kind: str, content: Mapping[str, Any], durable: bool = False) -> None:
    write_file(path, seal(kind, content, indent=1) + "\n", durable)


def read_json(path: Path, kind: str) -> Json:
    return unseal(kind, path.read_bytes(), path)


def write_record(path: Path, kind: str, record: Any, durable: bool = False) -> None:
    """Store a dataclass."""
    write_json(path, kind, asdict(record), durable)


@cache
def _adapter(cls: type) -> TypeAdapter[Any]:
    return TypeAdapter(cls)


def as_record(cls: type[T], content: Json, path: Path) -> T:
    try:
        return _adapter(cls).validate_python(content)  # type: ignore[arg-type]
    except ValidationError as error:
        first = error.errors()[0]
        raise DamagedFileError(path, f"{first['loc']}: {first['msg']}") from error


def read_record(path: Path, kind: str, cls: type[T]) -> T:
    return as_record(cls, read_json(path, kind), path)


def sealed_arrays(kind: str, arrays: Mapping[str, np.ndarray], header: Json | None = None) -> bytes:
    """As a safetensors file, under the name and version of its format."""
    dense = {name: np.array(array, order="C", copy=None) for name, array in arrays.items()}
    return safetensors.numpy.save(dense, {HEADER_KEY: seal(kind, with_digest(kind, dense, header or {}))})


def write_arrays(path: Path, kind: str, arrays: Mapping[str, np.ndarray], header: Json | None = None) -> None:
    write_file(path, sealed_arrays(kind, arrays, header), durable=True)


@contextmanager
def _opened(path: Path, kind: str) -> Iterator[tuple[Any, Json]]:
    refuse_pointer(path)  # and a missing or forbidden file, which safetensors words poorly
    try:
        with safe_open(path, framework="numpy") as stored:
            yield stored, unseal(kind, (stored.metadata() or {}).get(HEADER_KEY, ""), path)
    except SafetensorError as error:
        raise DamagedFileError(path, error) from error


def read_header(path: Path, kind: str) -> Json:
    with _opened(path, kind) as (_, header):
        return header


def read_arrays(path: Path, kind: str) -> tuple[dict[str, np.ndarray], Json]:
    """The arrays and the header of a safetensors file, checked by its digest. Releases 0.1 and 0.2 wrote none."""
    with _opened(path, kind) as (stored, header):
        arrays = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
    expected = header.pop(DIGEST_KEY, None)
    if expected and expected != content_digest(arrays, header):
        raise DamagedFileError(path, "its content does not match its digest")
    return arrays, header
