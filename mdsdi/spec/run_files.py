"""Whether the files of a finished run are still whole."""

from functools import lru_cache
from pathlib import Path

from safetensors import SafetensorError, safe_open

from mdsdi.spec.records import DamagedFileError, read_arrays
from mdsdi.spec.runs import FEATURES_FILE, MODEL_FILE, PREDICTIONS_FILE, RESULT_FILE, read_result
from mdsdi.util.errors import UserError

KINDS = {MODEL_FILE: "model", PREDICTIONS_FILE: "predictions", FEATURES_FILE: "features"}
# A grid may hold a thousand ResNets. Those are checked for their length here, and by their digest when they are used.
ALWAYS_DIGESTED_BYTES = 4_000_000


def damage_in(folder: Path) -> str | None:
    """What is wrong with the run whose result.json is in `folder`. Files are read again only once they change."""
    return _damage(folder, tuple(_version(folder / name) for name in (RESULT_FILE, *KINDS)))


def _version(file: Path) -> tuple[int, ...]:
    try:
        found = file.stat()
    except FileNotFoundError:
        return ()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


@lru_cache(maxsize=100_000)
def _damage(folder: Path, _versions: tuple[tuple[int, ...], ...]) -> str | None:
    name = RESULT_FILE
    try:
        result = read_result(folder)
        if result.status == "diverged":
            return None
        is_shipped = not result.spec.held_out
        needed = [MODEL_FILE] if is_shipped else [MODEL_FILE, PREDICTIONS_FILE]
        for name, kind in KINDS.items():
            if name in needed or (folder / name).exists():
                _check(folder / name, kind, is_shipped)
    except FileNotFoundError:
        return f"{name} is missing"
    except DamagedFileError as error:
        return f"{name} is damaged ({error.why})"
    except SafetensorError as error:
        return f"{name} is damaged ({error})"
    except UserError:  # of a newer mdsdi: it must not be replaced, and whoever reads it is told
        pass
    return None


def _check(file: Path, kind: str, always_digest: bool) -> None:
    if file.stat().st_size <= ALWAYS_DIGESTED_BYTES or always_digest:
        read_arrays(file, kind)
    else:
        with safe_open(file, framework="numpy"):
            pass
