"""The default `compare` beside two peers, in balanced accuracy at each held-out site. It needs timm.

python -m benchmarks.hard_sites FOLDER...     each is <site>/<class>/<image>
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import mdsdi
from benchmarks import plain_script, plain_tuning
from mdsdi.spec.backbone_config import DINOV2_SMALL

BALANCED = {"training.select_by": "balanced_accuracy"}


def by_compare(folder: Path) -> dict[str, float]:
    """Each site is scored by what the other sites chose."""
    found = mdsdi.compare(folder, Path(os.environ["MDSDI_STORE"], folder.name), settings=BALANCED)
    print(found.text, file=sys.stderr)
    return {site: outcome["score"] for site, outcome in found.attrs["new_site"].items()}


def by_evaluate(folder: Path) -> dict[str, float]:
    """Each site is scored by the model of a comparison that was given only the others."""
    scores = {}
    for site in sorted(folder.iterdir()):
        work = Path(os.environ["MDSDI_STORE"], f"{folder.name}_without_{site.name}")
        shutil.copytree(folder, work / "data", ignore=shutil.ignore_patterns(site.name), dirs_exist_ok=True)
        print(mdsdi.compare(work / "data", work / "out", settings=BALANCED).text, file=sys.stderr)
        scores[site.name] = float(mdsdi.evaluate(work / "out/model", site).balanced_accuracy.iloc[0])
    return scores


def by_probe_script(folder: Path) -> dict[str, float]:
    return plain_script.balanced_by_site(folder, DINOV2_SMALL)


ENTRANTS = {
    "compare": by_compare,
    "script": by_probe_script,
    "tuning": plain_tuning.balanced_by_site,
    "evaluate": by_evaluate,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--only", nargs="+", choices=list(ENTRANTS), default=list(ENTRANTS)[:3])
    parser.add_argument("--cache", help="A folder that keeps the features, runs and models. Without it none is reused.")
    given = parser.parse_args()
    scratch = tempfile.TemporaryDirectory()
    os.environ["MDSDI_STORE"] = given.cache or scratch.name
    for task in given.folders:
        for name in given.only:
            start = time.perf_counter()
            scores = ENTRANTS[name](task)
            row = {"sites": scores, "mean": fmean(scores.values()), "minutes": (time.perf_counter() - start) / 60}
            print(json.dumps({"task": task.name, "entrant": name, **row}), flush=True)
