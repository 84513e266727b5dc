"""`mdsdi compare --quick` beside the plain script. Each is a whole process, and starts with an empty cache.

python -m benchmarks.comparing FOLDER...     benchmarks/tasks.py makes such folders
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from mdsdi.spec.backbone_config import DINOV2_SMALL


def _timed(module: str, *arguments: str, store: Path) -> tuple[str, float]:
    start = time.perf_counter()
    environment = os.environ | {"MDSDI_STORE": str(store)}
    done = subprocess.run(
        [sys.executable, "-m", module, *arguments], stdout=subprocess.PIPE, env=environment, check=True
    )
    return done.stdout.decode(), time.perf_counter() - start


def side_by_side(folder: Path, backbone: str, embeddings: list[str]) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as scratch:
        printed, baseline = _timed("benchmarks.plain_script", str(folder), backbone, store=Path(scratch))
        rows = {"script": {"accuracy": float(printed), "seconds": baseline, "ratio": 1.0}}
        for embedding in embeddings:
            place = Path(scratch, embedding)
            options = ["--backbones", backbone, "-S", f"frozen.embedding={embedding}", "--out", str(place / "out")]
            printed, seconds = _timed(
                "mdsdi", "compare", str(folder), "--json", "--quick", *options, store=place / "store"
            )
            accuracy = json.loads(printed)["new_site_accuracy"]
            rows[embedding] = {"accuracy": accuracy, "seconds": seconds, "ratio": seconds / baseline}
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--backbone", default=DINOV2_SMALL)
    parser.add_argument("--embeddings", default="float32,bf16")
    given = parser.parse_args()
    for task in given.folders:
        print(json.dumps({task.name: side_by_side(task, given.backbone, given.embeddings.split(","))}), flush=True)
