"""Writing results into a folder of the user's, without ever replacing a file that they made or edited."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from hashlib import sha256
from pathlib import Path

from mdsdi.util.errors import DISK_FULL, UserError, listed
from mdsdi.util.files import atomic, file_digest, write_file

# For each file that we wrote, the digests that it may have.
LEDGER = ".mdsdi-outputs.json"
Content = str | bytes | Path


def _ledger(folder: Path) -> dict[str, list[str]]:
    try:
        return dict(json.loads((folder / LEDGER).read_bytes())["files"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return {}


def _is_ours(file: Path, digests: Iterable[str]) -> bool:
    return file.is_file() and not file.is_symlink() and file_digest(file) in digests


def check_writable(folder: Path) -> None:
    """Refuse, before any work, a folder in which no file can be made. It need not exist yet."""
    existing = next(place for place in (folder, *folder.absolute().parents) if os.path.exists(place))
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        if error.errno in DISK_FULL:
            raise
        raise UserError(
            f"Nothing can be written in {existing} ({error.strerror}). Correct that, or choose another --out."
        ) from None


def check_outputs(folder: Path, names: Iterable[str]) -> None:
    """Refuse a folder in which one of these names is taken by something other than our own untouched output."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--out {folder} is a file. Give a folder.")
    check_writable(folder)
    ledger = _ledger(folder)
    present = [name for name in names if (folder / name).exists() or (folder / name).is_symlink()]
    if theirs := [name for name in present if not _is_ours(folder / name, ledger.get(name, []))]:
        raise UserError(
            f"{folder} holds {listed(theirs, 3)}, which mdsdi did not write or which changed since. "
            "Move that away, or choose another --out."
        )


def write_outputs(folder: Path, files: Mapping[str, Content]) -> None:
    """Write texts, bytes and copies of files, in order, and remove our untouched earlier outputs."""
    check_outputs(folder, files)
    earlier = _ledger(folder)
    contents = {name: _encoded(content) for name, content in files.items()}
    now = {name: [_digest(content)] for name, content in contents.items()}
    # Both sets first, so that whatever a kill leaves is still known as ours.
    _write_ledger(folder, {name: earlier.get(name, []) + now.get(name, []) for name in earlier | now})
    for name in earlier.keys() - now.keys():
        if (folder / name).resolve().is_relative_to(folder.resolve()) and _is_ours(folder / name, earlier[name]):
            (folder / name).unlink()
    for name, content in contents.items():
        with atomic(folder / name) as draft:
            if isinstance(content, Path):
                shutil.copyfile(content, draft)
            else:
                draft.write_bytes(content)
    _write_ledger(folder, now)


def _encoded(content: Content) -> bytes | Path:
    return content.encode() if isinstance(content, str) else content


def _digest(content: bytes | Path) -> str:
    return file_digest(content) if isinstance(content, Path) else sha256(content).hexdigest()


def _write_ledger(folder: Path, files: Mapping[str, list[str]]) -> None:
    write_file(folder / LEDGER, json.dumps({"format": "mdsdi-outputs", "version": 1, "files": files}, indent=1) + "\n")
