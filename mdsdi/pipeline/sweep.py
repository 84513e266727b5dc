"""Training the grid outside DVC, and asking the store how far it has come."""

from dataclasses import dataclass

from mdsdi.config import Config
from mdsdi.data.prepare import dataset_folder, ensure_dataset
from mdsdi.data.recipe import recipe_for
from mdsdi.data.stored import INFO_FILE, DatasetInfo, read_info
from mdsdi.pipeline.train import job_for
from mdsdi.plan import Cell, PlannedRun, distinct_runs, plan_cells
from mdsdi.project import DATASETS
from mdsdi.store import Slot, State, Store
from mdsdi.training.job import Job


@dataclass(frozen=True)
class Standing:
    """A planned run in the store. It has no slot until its dataset is there, for the key holds the images' digest."""

    cell: Cell
    run: PlannedRun
    info: DatasetInfo | None
    slot: Slot | None

    @property
    def state(self) -> State:
        return self.slot.state if self.slot else "to train"

    @property
    def remark(self) -> str:
        """Why the run failed or how far it came, to print after its name."""
        if self.slot and self.state == "failed":
            return f": {self.slot.failure()}"
        progress = self.slot.progress() if self.slot and self.state == "unfinished" else None
        return f": reached step {progress.step:,}" if progress else ""


def standings(config: Config, store: Store) -> list[Standing]:
    runs = distinct_runs(plan_cells(config))
    infos = {}
    for name in config.grid.datasets:
        # `dvc pull` fills only the second place.
        folders = [dataset_folder(store, recipe_for(config, name)), DATASETS / name]
        infos[name] = next((read_info(folder) for folder in folders if (folder / INFO_FILE).exists()), None)
    return [
        Standing(cell, run, info := infos[cell.dataset], store.slot(run.spec.key(info.fingerprint)) if info else None)
        for cell, run in runs
    ]


def prepared_jobs(config: Config, store: Store) -> list[Job]:
    """Every run of the grid as a job, with the datasets and weights fetched: compute nodes may be offline."""
    runs = distinct_runs(plan_cells(config))
    folders = {name: ensure_dataset(store, recipe_for(config, name)) for name in config.grid.datasets}
    for dataset, test_env in {(cell.dataset, cell.test_env) for cell, _ in runs}:
        read_info(folders[dataset]).held_out(test_env)
    for cell, run in runs:
        store.adopt(cell.folder(run))
    jobs = [job_for(cell, run, config.compute, store, folders[cell.dataset]) for cell, run in runs]
    backbones = [job.spec.backbone for job in jobs if not job.slot.finished]
    for backbone in {(b.arch, b.weights): b for b in backbones if b.weights not in (None, "none")}.values():
        from mdsdi.models.weights import pretrained_state

        pretrained_state(backbone)
    return jobs
