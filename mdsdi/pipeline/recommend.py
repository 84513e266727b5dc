"""The stage `recommend`: what `mdsdi compare` does, for a dataset of the grid."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

from mdsdi.execution.comparison import Comparison
from mdsdi.reporting import formats
from mdsdi.reporting.escaping import markdown_text
from mdsdi.reporting.html import render_page
from mdsdi.reporting.recommendation import Recommendation, accuracy_table, advice, recommend
from mdsdi.spec.paths import DATASETS, RECOMMENDED
from mdsdi.spec.runs import ENCODER_FILE, METHOD_FILE, MODEL_FILE, RESULT_FILE
from mdsdi.store import Store
from mdsdi.training.job import Job
from mdsdi.util.outputs import Content, check_outputs, write_outputs

MODEL_FOLDER = "model"
MODEL_FILES = (MODEL_FILE, ENCODER_FILE, METHOD_FILE, RESULT_FILE)
REPORTS = ("report.md", "report.html", "comparison.json")


def recommend_stage(name: str) -> None:
    from mdsdi.planning.params import load_config

    config = load_config()
    comparison = Comparison(config, name, DATASETS / name, Store.open(), config.grid.methods, config.grid.seeds)
    print(*advice(compare_into(comparison, RECOMMENDED / name)), f"See {RECOMMENDED / name}.", sep="\n")


def check_destination(out: Path) -> None:
    check_outputs(out, [*REPORTS, *(f"{MODEL_FOLDER}/{name}" for name in MODEL_FILES)])


def compare_into(
    comparison: Comparison, out: Path, announce: Callable[[list[Job]], None] = lambda jobs: None
) -> Recommendation:
    """Choose a method, train it on all domains, and write the report and that model."""
    found = recommend(comparison.trials(announce))
    final, table = comparison.train_on_all(found.recommended), accuracy_table(found)
    reports = (
        "\n\n".join(["# Which method to use", *map(markdown_text, advice(found)), formats.markdown(table)]),
        render_page("Which method to use", advice(found), [table]),
        json.dumps(found.as_json(), indent=1) + "\n",
    )
    with tempfile.TemporaryDirectory() as scratch:
        sources = {name: final.slot.folder / name for name in MODEL_FILES}
        if final.spec.backbone.kind == "frozen":
            from mdsdi.training.features import write_encoder

            sources[ENCODER_FILE] = Path(scratch, ENCODER_FILE)
            write_encoder(sources[ENCODER_FILE], final.spec.backbone)
        files: dict[str, Content] = {f"{MODEL_FOLDER}/{name}": file for name, file in sources.items() if file.exists()}
        write_outputs(out, files | dict(zip(REPORTS, reports, strict=True)))
    return found
