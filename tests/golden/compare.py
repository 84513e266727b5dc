"""The golden cases, and whether one still gives what golden.json holds for it."""

import json
from pathlib import Path

import numpy as np

from mdsdi.methods.lookup import settings_class
from mdsdi.spec import identity
from mdsdi.spec.method_names import BUILT_IN, LINEAR_HEADS
from mdsdi.util.files import write_file
from tests.golden import cases

GOLDEN = Path(__file__).with_name("golden.json")
# Another CPU draws the float32 initial weights with other rounding.
TOLERANCES = {"exact": 1e-6, "logged": 2e-4, "solved": 2e-3}


def read_golden():
    return json.loads(GOLDEN.read_text())


def write_golden(golden):
    lines = [f"{json.dumps(case)}: {json.dumps(entry)}" for case, entry in sorted(golden.items())]
    write_file(GOLDEN, "{\n" + ",\n".join(lines) + "\n}\n")


def _can_train(method, family):
    return not (family == "frozen" and settings_class(method).needs_pixels)


def all_cases():
    runs = [
        f"{method}/{family}" for family in identity.FAMILY_MODULES for method in BUILT_IN if _can_train(method, family)
    ]
    runs += [f"{head}/frozen" for head in LINEAR_HEADS]
    return list(dict.fromkeys([*runs, *cases.OPTIONS, *(f"dataset/{name}" for name in cases.DATASETS)]))


def observe(case, folder):
    """Run the case in `folder`, which keeps the inputs for later ones."""
    subject, _, name = case.partition("/")
    cases.make_inputs(folder, name.partition("/")[0])
    return cases.observe_dataset(name, folder) if subject == "dataset" else cases.observe_run(case, folder)


def agrees(observed, golden):
    if "fingerprint" in golden:
        return observed["fingerprint"] == golden["fingerprint"]
    return all(
        len(observed[part]) == len(golden[part]) and np.allclose(observed[part], golden[part], tolerance, tolerance)
        for part, tolerance in TOLERANCES.items()
        if part in golden
    )
