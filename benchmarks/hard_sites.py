"""The default `compare` beside two peers, in balanced accuracy at each held-out site. It needs timm.

python -m benchmarks.hard_sites FOLDER...     each is <site>/<class>/<image>
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from statistics import fmean

import mdsdi
from benchmarks import plain_script, plain_tuning
from mdsdi.spec.backbone_config import DINOV2_SMALL


def by_compare(folder: Path) -> dict[str, float]:
    """From an empty cache. Each site is scored by the candidate that the other sites chose."""
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MDSDI_STORE"] = str(Path(scratch, "store"))
        found = mdsdi.compare(folder, Path(scratch, "out"), settings={"training.select_by": "balanced_accuracy"})
    return {site: outcome["score"] for site, outcome in found.attrs["new_site"].items()}


def by_probe_script(folder: Path) -> dict[str, float]:
    return plain_script.balanced_by_site(folder, DINOV2_SMALL)


ENTRANTS = {"compare": by_compare, "script": by_probe_script, "tuning": plain_tuning.balanced_by_site}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--only", nargs="+", choices=list(ENTRANTS), default=list(ENTRANTS))
    given = parser.parse_args()
    for task in given.folders:
        for name in given.only:
            start = time.perf_counter()
            scores = ENTRANTS[name](task)
            row = {"sites": scores, "mean": fmean(scores.values()), "minutes": (time.perf_counter() - start) / 60}
            print(json.dumps({"task": task.name, "entrant": name, **row}), flush=True)
