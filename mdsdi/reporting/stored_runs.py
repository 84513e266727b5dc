"""Scoring a finished run from its stored predictions and features, or from its record."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from mdsdi.data.digits import SWAPPED_CLASS
from mdsdi.data.stored import DatasetInfo
from mdsdi.planning.grid import PlannedRun, TrainStage
from mdsdi.reporting import probe
from mdsdi.reporting.results import ScoredRun, confusion, score_by_domain
from mdsdi.reporting.run_records import read_run_record
from mdsdi.spec.records import read_arrays
from mdsdi.spec.runs import FEATURES_FILE, PREDICTIONS_FILE, RECORD_FILE, RESULT_FILE, read_result
from mdsdi.training.selection import by_oracle

CONFUSION_CELLS = 400


def scored_run(folder: Path, stage: TrainStage, planned: PlannedRun, info: DatasetInfo) -> ScoredRun:
    if not (folder / RESULT_FILE).exists() and (folder / RECORD_FILE).exists():
        run = read_run_record(folder / RECORD_FILE).run
        result = replace(run.result, spec=planned.spec)
        return replace(run, name=stage.name, ablation=stage.ablation, draw=planned.draw, result=result, imported=True)
    # The store may hold it from when its dataset or weights file had another name.
    result = replace(read_result(folder), spec=planned.spec)
    run = ScoredRun(stage.name, stage.ablation, planned.draw, result, {})
    if result.selected_step is None:
        return run
    predictions, _ = read_arrays(folder / PREDICTIONS_FILE, "predictions")
    labels = predictions["label"]
    swapped = predictions.get("swapped")
    sizes = {domain: info.sizes[domain] for domain in planned.spec.held_out}
    steps = {
        "validation": result.selected_step,
        "last": result.history[-1].step,
        "oracle": by_oracle(result.history).step,
    }
    return replace(
        run,
        scores={
            rule: score_by_domain(labels, predictions[rule], len(info.classes), step, sizes)
            for rule, step in steps.items()
            if rule in predictions
        },
        probe=_probe(folder / FEATURES_FILE, [list(info.domains).index(domain) for domain in result.sources]),
        swapped_accuracy=None if swapped is None else 100 * float(np.mean(swapped == SWAPPED_CLASS)),
        confusion=confusion(labels, predictions["validation"], CONFUSION_CELLS),
    )


def _probe(file: Path, source_indices: list[int]) -> dict[str, float]:
    return probe.measure(read_arrays(file, "features")[0], source_indices) if file.exists() else {}
