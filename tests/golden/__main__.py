"""`make golden`: record the cases that have no values yet, or those named, whose results were wrong."""

import sys
import tempfile
from pathlib import Path

from mdsdi.errors import UserError, friendly_exit, nearest
from mdsdi.util.progress import track
from tests.golden.compare import all_cases, observe, read_golden, write_golden


def record(named):
    golden = read_golden()
    for case in named:
        if case not in all_cases():
            raise UserError(f"There is no golden case '{case}'. {nearest(case, all_cases())}")
    due = named or [case for case in all_cases() if case not in golden]
    with tempfile.TemporaryDirectory() as folder:
        golden |= {case: observe(case, Path(folder)) for case in track(due, "Golden runs", len(due))}
    write_golden({case: golden[case] for case in all_cases() if case in golden})
    print(f"Recorded {len(due)} case(s).")


if __name__ == "__main__":
    with friendly_exit():
        record(sys.argv[1:])
