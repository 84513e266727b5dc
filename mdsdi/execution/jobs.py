"""A grid's runs as jobs for an executor."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from mdsdi.data.recipe import recipe_for
from mdsdi.data.stored import StoredDataset, read_info
from mdsdi.planning.grid import PlannedRun, TrainStage, distinct_runs, plan_stages
from mdsdi.spec.config import Compute, Config
from mdsdi.spec.identity import encoder_key
from mdsdi.spec.paths import LIVE, checkout, user_path
from mdsdi.store import Store
from mdsdi.store_users import note_use
from mdsdi.training.job import Job


def job_for(
    stage: TrainStage, run: PlannedRun, compute: Compute, store: Store, dataset: Path, split: Path | None = None
) -> Job:
    method_file = user_path(stage.method_file) if stage.method_file else None
    job = Job.on(dataset, stage.label(run), run.spec, compute, store, method_file)
    note_jobs(store, [job])
    return replace(
        job,
        split_file=str(split.absolute()) if split else None,
        live_folder=str(checkout() / LIVE / stage.id / run.folder_name),
    )


def note_jobs(store: Store, jobs: Iterable[Job]) -> None:
    """Mark these runs, those that they build on and their features as this project's."""
    for job in jobs:
        features = [] if job.spec.backbone.traits.on_pixels else [encoder_key(job.spec.backbone)]
        note_use(store.root, [*(part.slot.key for part in (job, *job.ingredients)), *features])


def prepared_jobs(config: Config, store: Store) -> list[Job]:
    """The grid's runs as jobs, but for imported ones. Datasets and weights are fetched: nodes may be offline."""
    from mdsdi.data.prepare import ensure_dataset  # with its downloaders, which a train stage does not need

    runs = distinct_runs(plan_stages(config))
    folders = {name: ensure_dataset(store, recipe_for(config, name)) for name in config.grid.datasets}
    note_use(store.root, [folder.parent.name for folder in folders.values()])
    for dataset, test_env in {(stage.dataset, stage.test_env) for stage, _ in runs}:
        read_info(folders[dataset]).held_out(test_env)
    for stage, run in runs:
        store.adopt(stage.folder(run))
    jobs = [job_for(stage, run, config.compute, store, folders[stage.dataset]) for stage, run in runs]
    jobs = [job for job in jobs if not job.slot.imported]
    _fetch_weights(job for job in jobs if not job.slot.finished)
    return jobs


def _fetch_weights(jobs: Iterable[Job]) -> None:
    by_weights = {}
    for job in jobs:
        backbone = job.spec.backbone
        if backbone.weights not in (None, "none"):
            by_weights[backbone.arch, backbone.weights_sha256, backbone.weights] = backbone
    for backbone in by_weights.values():
        from mdsdi.models.weights import pretrained_state

        pretrained_state(backbone)


def one_for_each_embedding(jobs: Iterable[Job]) -> list[Job]:
    """A job for each dataset and frozen encoder. Jobs that differ only in how they train share their features."""
    frozen = [job for job in jobs if not job.spec.backbone.traits.on_pixels]
    return list({(job.dataset, encoder_key(job.spec.backbone)): job for job in frozen}.values())


def embed_beforehand(jobs: Iterable[Job]) -> None:
    """Compute the frozen features that these jobs lack, here, where progress shows. Workers would otherwise."""
    for job in one_for_each_embedding(job for job in jobs if not job.slot.finished):
        from mdsdi.training import features, hardware

        dataset = StoredDataset(Path(job.dataset))
        device = hardware.device_for(job.compute)
        features.ensure_features(
            job.features, dataset, job.spec.backbone, device, threads=job.compute.embedding_threads
        )
