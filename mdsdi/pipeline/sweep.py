"""The stage `sweep`: fill the machine with the grid's missing runs, which the train stages then only collect."""

from pathlib import Path

from mdsdi.execution.sweep import sweep
from mdsdi.pipeline.collect import note_checked
from mdsdi.planning.grid import TrainStage
from mdsdi.spec.paths import PLAN, SWEPT
from mdsdi.spec.records import read_record
from mdsdi.spec.runs import RUN_FILES
from mdsdi.training.job import Job
from mdsdi.util.files import write_file


def sweep_stage() -> None:
    _note_for_train_stages(sweep())
    # Without an output, DVC would skip this stage in a fresh clone, whose lock says that it has run.
    write_file(SWEPT, (PLAN / "sweep.json").read_bytes())


def _note_for_train_stages(jobs: dict[str, Job]) -> None:
    links_by_stage = {}
    datasets = {}
    for file in sorted(PLAN.glob("train/**/*.json")):
        stage = read_record(file, "plan", TrainStage)
        found = {stage.folder(run): job for run in stage.runs if (job := jobs.get(run.spec.identity))}
        if not found or len(found) < len(stage.runs):  # it is skipped, or some of its runs are imported
            continue
        links: dict[Path, Path] = {}
        for folder, job in found.items():
            datasets[stage.dataset] = Path(job.dataset)
            sources = [job.slot.folder / name for name in RUN_FILES]
            links |= {folder / source.name: source for source in sources if source.exists()}
        links_by_stage[stage.id] = links
    note_checked(links_by_stage, datasets)
