"""The stage `sweep`: fill the machine with the grid's missing runs, which the train stages then only collect."""

from mdsdi.execution.sweep import sweep
from mdsdi.spec.paths import PLAN, SWEPT
from mdsdi.util.files import write_file


def sweep_stage() -> None:
    sweep()
    # Without an output, DVC would skip this stage in a fresh clone, whose lock says that it has run.
    write_file(SWEPT, (PLAN / "sweep.json").read_bytes())
