"""Linking a train stage's runs without reading its plan, where the stage `sweep` has just found them whole.

DVC starts a process for each of up to 550 train stages. This module imports no NumPy or pydantic, which would be most
of each one's time.
"""

import json
import os
from pathlib import Path

from mdsdi.spec.paths import DATASETS, PLAN
from mdsdi.util.files import file_digest, file_version, link, write_file

# A scratch file: without it, or with a stale one, a stage checks its runs itself.
CHECKED = Path(".dvc/tmp/mdsdi-checked-runs.json")


def note_checked(links_by_stage: dict[str, dict[Path, Path]], datasets: dict[str, Path]) -> None:
    """Each stage has its output's files and their sources. `datasets` has the folder that each one's runs read."""
    stages = {
        stage_id: {
            "inputs": _inputs(stage_id, datasets[stage_id.partition("/")[0]]),
            "links": [(str(output), str(source), file_version(source)) for output, source in links.items()],
        }
        for stage_id, links in links_by_stage.items()
    }
    write_file(CHECKED, json.dumps(stages))


def collected(stage_id: str) -> bool:
    """Link the stage's runs, if they and its inputs are as they were checked."""
    try:
        stage = json.loads(CHECKED.read_bytes())[stage_id]
        if stage["inputs"] != _inputs(stage_id, DATASETS / stage_id.partition("/")[0]):
            return False
    except (OSError, ValueError, KeyError):
        return False
    if any(list(file_version(Path(source))) != version for _, source, version in stage["links"]):
        return False
    for output, source, _ in stage["links"]:
        link(Path(source), Path(output))
    return True


def _inputs(stage_id: str, dataset: Path) -> list[str]:
    plan = PLAN / "train" / f"{stage_id}.json"
    return [file_digest(plan), file_digest(dataset / "dataset.json"), os.environ.get("MDSDI_STORE", "")]


def collect_or_train(stage_id: str) -> None:
    if not os.environ.get("MDSDI_RETRAIN") and collected(stage_id):
        print("Every run was taken from the store.")
        return
    from mdsdi.pipeline.train import train

    train(stage_id)
