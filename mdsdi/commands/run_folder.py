"""Handing a finished run to the user, in a folder that may hold files of theirs."""

from itertools import count
from pathlib import Path

from mdsdi.spec.records import DamagedFileError, read_arrays, read_json
from mdsdi.spec.runs import ENCODER_FILE, FEATURES_FILE, METHOD_FILE, MODEL_FILE, PREDICTIONS_FILE, RESULT_FILE
from mdsdi.util.errors import UserError, warn
from mdsdi.util.files import link, remove
from mdsdi.util.outputs import check_writable

# Each file's format. The result comes last: where it exists, the others are complete.
FORMATS = {
    MODEL_FILE: "model",
    ENCODER_FILE: "encoder",
    PREDICTIONS_FILE: "predictions",
    FEATURES_FILE: "features",
    RESULT_FILE: "run",
}


def run_files_in(out: Path) -> list[str]:
    """The files of a run that `out` holds. One that only bears such a name is refused, whatever the flags."""
    if out.exists() and not out.is_dir():
        raise UserError(f"--out {out} is a file. Give a folder.")
    present = [name for name in FORMATS if (out / name).exists()]
    if RESULT_FILE not in present:
        check_writable(out)
    for name in present:
        try:
            (read_json if name == RESULT_FILE else read_arrays)(out / name, FORMATS[name])
        except DamagedFileError:
            raise UserError(
                f"{out / name} is damaged or no file of mdsdi's. Move it, or choose another --out."
            ) from None
    return present


def deliver(source: Path, out: Path) -> None:
    """Put the run in `source` in the place of any that `out` holds."""
    for name in reversed(run_files_in(out)):
        remove(out / name)
    code = source / METHOD_FILE
    theirs = out / METHOD_FILE
    if code.exists():
        if theirs.exists() and theirs.read_bytes() != code.read_bytes():
            aside = next(file for n in count(1) if not (file := out / f"{METHOD_FILE}.{n}").exists())
            warn(f"{theirs} was not this run's code, and is now {theirs.rename(aside)}.")
        if not theirs.exists():
            link(code, theirs)
    for name in FORMATS:
        if (source / name).exists():
            link(source / name, out / name)
