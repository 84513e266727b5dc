"""Handing a finished run to the user, in a folder that may hold files of theirs."""

from itertools import count
from pathlib import Path

from mdsdi.evaluation.model_folder import CALIBRATION_FILE, tied
from mdsdi.spec.records import DamagedFileError, read_arrays, read_json
from mdsdi.spec.runs import ENCODER_FILE, FEATURES_FILE, METHOD_FILE, MODEL_FILE, PREDICTIONS_FILE, RESULT_FILE
from mdsdi.util.errors import UserError, warn
from mdsdi.util.files import write_file
from mdsdi.util.outputs import Content, Outputs, check_writable, finish_writing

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
    finish_writing(out)
    if (out / CALIBRATION_FILE).exists():
        raise UserError(f"{out} holds a model of `mdsdi compare` or `mdsdi adapt`. Choose another --out.")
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
    replaced = run_files_in(out)
    files: dict[str, Content] = {name: source / name for name in (*FORMATS, METHOD_FILE) if (source / name).exists()}
    if ENCODER_FILE in files and MODEL_FILE in files:
        files = tied(files)
    inputs = []
    if METHOD_FILE in files:
        _keep_a_copy(out / METHOD_FILE, source / METHOD_FILE)
        replaced.append(METHOD_FILE)
    else:
        inputs.append(out / METHOD_FILE)  # code is never deleted
    Outputs(out, "train", inputs=inputs, adopted=replaced).write(files)


def _keep_a_copy(theirs: Path, ours: Path) -> None:
    if not theirs.exists() or theirs.read_bytes() == ours.read_bytes():
        return
    for number in count(1):
        aside = theirs.with_name(f"{theirs.name}.{number}")
        if not aside.exists():
            write_file(aside, theirs.read_bytes())
            warn(f"{theirs} was not this run's code, and is now {aside}.")
            return
