"""Kill a small `dvc repro` with SIGKILL at random moments, and compare its end with an undisturbed run's.

python scripts/soak.py [--kills 30]
"""

import argparse
import glob
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from mdsdi.spec.params_file import editing

PROFILE = "quick --datasets background_colored_mnist --methods irm,mdsdi --seeds 0,1 --steps 600"
LIFE_SECONDS = 4
COMPARED = ("metrics/results.json", "dvc.lock")


def new_project(folder: Path) -> Path:
    subprocess.run(["mdsdi", "init", str(folder)], check=True)
    subprocess.run(["mdsdi", "profile", *PROFILE.split()], cwd=folder, check=True)
    with editing(folder / "params.yaml") as params:
        params["compute"]["checkpoint_seconds"] = 0.5
    return folder


def repro(project: Path, life: float | None = None, from_checkpoint: bool = False) -> bool:
    """Whether it ended by itself. `life` counts from the start, or from the first new checkpoint."""

    def checkpoints() -> set[str]:
        return set(glob.glob(f"{project}/.store/runs/*/checkpoints/step-*"))

    old = checkpoints()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(["dvc", "repro"], cwd=project, stdout=log, stderr=log, start_new_session=True)
        while from_checkpoint and life and process.poll() is None and checkpoints() <= old:
            time.sleep(0.1)
        with suppress(subprocess.TimeoutExpired):
            process.wait(life)
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            return False
        log.seek(0)
        output = log.read()
    # A kill can tear dvc.lock or DVC's own lock; both are safe to delete.
    torn = [
        project / name for name in ("dvc.lock", ".dvc/tmp/rwlock") if Path(name).name in output.partition("ERROR")[2]
    ]
    if process.returncode and torn:
        print(f"  deleting the torn {torn[0].name}")
        torn[0].unlink()
        return repro(project, life, from_checkpoint)
    if process.returncode:
        sys.exit(f"dvc repro failed:\n{output}")
    return True


def contents(project: Path) -> list[list[str]]:
    # DVC lists stages in the order in which they first ran.
    return [sorted((project / name).read_text().splitlines()) for name in COMPARED]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    moments = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as scratch:
        calm = new_project(Path(scratch, "calm"))
        repro(calm)
        kills = 0
        while kills < options.kills:  # a project that finishes early is compared, and another takes its place
            project = new_project(Path(scratch, f"killed-{time.time_ns()}"))
            ended = False
            while not ended:
                life = moments.uniform(0.1, LIFE_SECONDS) if kills < options.kills else None
                # Half the kills wait for training to begin; else all would fall among DVC's work and the imports.
                if not (ended := repro(project, life, from_checkpoint=kills % 2 == 1)):
                    kills += 1
                    stored, partial = (
                        len(list(project.glob(f".store/runs/*/{name}"))) for name in ("result.json", "checkpoints")
                    )
                    print(
                        f"kill {kills} after {life:.1f} s: {stored} runs stored, {partial} with checkpoints", flush=True
                    )
            if contents(project) != contents(calm):
                sys.exit(f"FAILED: {' or '.join(COMPARED)} differs from the undisturbed run's.")
    print(f"After {kills} kills, {' and '.join(COMPARED)} equal the undisturbed run's.")


if __name__ == "__main__":
    main()
