"""Declaring that changed files compute what stored runs name, if the golden runs that reach them still hold."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from mdsdi.spec import identity
from mdsdi.util.errors import UserError, listed, nearest
from mdsdi.util.files import write_file
from mdsdi.util.progress import track
from tests.golden import compare


@contextmanager
def as_if_certified():
    """Within the block, today's files give the names that they will once they are certified."""
    live, table = identity.live_digests(), identity._table
    with mock.patch.object(identity, "_table", lambda file: live if file == identity.CERTIFIED else table(file)):
        yield


def certify(only=()):
    """Run the cases that reach a changed file, or `only` these. A file is certified if all of its cases ran."""
    golden, live = compare.read_golden(), identity.live_digests()
    certified = json.loads(identity.CERTIFIED.read_text())
    changed = {module for module in live if certified.get(module) != live[module]}
    reached = {case: compare.modules_of(case) for case in compare.all_cases()}
    for case in only:
        if case not in reached:
            raise UserError(f"There is no golden case '{case}'. {nearest(case, reached)}")
    with as_if_certified():
        unrecorded = {case for case in reached if golden.get(case, {}).get("identity") != compare.identity_of(case)}
        due = [case for case in reached if case in unrecorded or reached[case] & changed]
        names = list(only or due)
        observed = _observe(names)
    differing = [case for case in names if case not in unrecorded and not compare.agrees(observed[case], golden[case])]
    if differing:
        raise UserError(
            f"Not certified: the results of {listed(differing)} changed. Undo that, or, if the old results were wrong, "
            "add a Correction in mdsdi/spec/identity.py, which retrains the runs that it reaches."
        )
    for case in sorted(unrecorded & set(names)):
        print(f"Recorded {case}, which is new or corrected.")
        golden[case] = observed[case]
    exercised = set().union(*(reached[case] for case in names))
    unchecked = set().union(*(reached[case] for case in reached if case not in names))
    proven = changed & (exercised - unchecked)
    certified |= {module: live[module] for module in proven}
    _write({case: golden[case] for case in golden if case in reached}, certified, live)
    print(f"Certified {len(proven)} changed file(s) by {len(names)} of {len(reached)} golden cases.")
    if left := sorted(changed - proven):
        fix = "Run `make certify` for all of their cases" if only else "Add a case that runs them to tests/golden"
        raise UserError(f"Not certified: {listed(left)}. {fix}.")


def _observe(names):
    with tempfile.TemporaryDirectory() as folder:
        return {
            case: {"identity": compare.identity_of(case), **compare.observe(case, Path(folder))}
            for case in track(names, "Golden runs", len(names))
        }


def _write(golden, certified, live):
    lines = [f"{json.dumps(case)}: {json.dumps(entry)}" for case, entry in sorted(golden.items())]
    write_file(compare.GOLDEN, "{\n" + ",\n".join(lines) + "\n}\n")
    present = {module: certified[module] for module in live if module in certified}
    write_file(identity.CERTIFIED, json.dumps(present, indent=1) + "\n")
