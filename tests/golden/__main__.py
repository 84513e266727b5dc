"""`make certify`: if every golden run still holds, declare today's files to be the code that stored runs name."""

import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

from mdsdi.spec import identity
from mdsdi.util.errors import UserError, friendly_exit, listed
from mdsdi.util.files import write_file
from mdsdi.util.progress import track
from tests.golden import cases
from tests.golden.compare import GOLDEN, agrees, all_cases, identity_of, observe, read_golden


def certify(only):
    """`only` limits the cases, for tests of this command."""
    golden, live, changed = read_golden(), identity.live_digests(), []
    names, table = only or all_cases(), identity._table
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(identity, "_table", lambda file: live if file == identity.CERTIFIED else table(file)),
    ):
        cases.make_inputs(Path(folder))
        for case in track(names, "Golden runs", len(names)):
            now = {"identity": identity_of(case), **observe(case, Path(folder))}
            if case not in golden or golden[case]["identity"] != now["identity"]:
                print(f"Recorded {case}, which is new or corrected.")
                golden[case] = now
            elif not agrees(now, golden[case]):
                changed.append(case)
    if changed:
        raise UserError(
            f"Not certified: the results of {listed(changed)} changed. Undo that, or, if the old results were wrong, "
            "add a Correction in mdsdi/spec/identity.py, which retrains the runs that it reaches."
        )
    lines = [f"{json.dumps(case)}: {json.dumps(entry)}" for case, entry in sorted(golden.items())]
    write_file(GOLDEN, "{\n" + ",\n".join(lines) + "\n}\n")
    write_file(identity.CERTIFIED, json.dumps(live, indent=1) + "\n")
    print(f"Certified {len(live)} files by {len(names)} golden cases.")


if __name__ == "__main__":
    with friendly_exit():
        certify(sys.argv[1:])
