"""The stages `watch` and `plan`."""

from dataclasses import asdict
from pathlib import Path

from mdsdi.data.recipe import recipe_for
from mdsdi.planning.grid import TrainStage, distinct_runs, plan_stages
from mdsdi.planning.params import load_config
from mdsdi.planning.planner import backbone_section
from mdsdi.planning.stage_plans import DownloadPlan, EvaluatePlan, SplitPlan, write_plan
from mdsdi.reporting.study import ReportPlan
from mdsdi.spec.code_digest import PACKAGE, code_digest
from mdsdi.spec.config import Config
from mdsdi.spec.paths import INPUTS, PLAN
from mdsdi.spec.records import write_json
from mdsdi.store import Store
from mdsdi.util.files import atomic, digest, file_digest


def _own_stamp(config: Config, dataset: str) -> str:
    if dataset not in config.own_datasets or dataset not in config.grid.datasets:
        return ""
    from mdsdi.data.sources import source_stamp

    return source_stamp(recipe_for(config, dataset))


def watch(kind: str, name: str) -> None:
    """Note the state of one of the user's own datasets or methods, so that a change reaches `plan`.

    DVC has no optional dependencies, so these files cannot be dependencies of `plan` itself.
    """
    config = load_config()
    stamp = _own_stamp(config, name) if kind == "dataset" else code_digest(config.method_file(name) or "")
    write_json(INPUTS / f"{kind}-{name}.json", "stamp", {"stamp": stamp})


def plan() -> None:
    config = load_config()
    stages = plan_stages(config)
    with atomic(PLAN) as folder:
        for stage in stages:
            write_plan(folder, f"train/{stage.id}", stage)
        for dataset in config.grid.datasets:
            _plan_dataset(folder, config, dataset, [stage for stage in stages if stage.dataset == dataset])
        write_plan(folder, "report", _report_plan(config))
    store, runs = Store.open(), distinct_runs(stages)
    for stage, run in runs:
        store.adopt(stage.folder(run))
    print(f"Planned {len(runs):,} runs in {len(stages):,} train stages.")


def _plan_dataset(folder: Path, config: Config, dataset: str, stages: list[TrainStage]) -> None:
    write_plan(folder, f"download/{dataset}", DownloadPlan(recipe_for(config, dataset), _own_stamp(config, dataset)))
    held_out = sorted({stage.test_env for stage in stages})
    split = SplitPlan(config.grid.seeds, config.data.validation_fraction, held_out, code_digest("mdsdi.data.splits"))
    write_plan(folder, f"split/{dataset}", split)
    digests = {stage.id: digest([run.spec.identity for run in stage.runs]) for stage in stages}
    write_plan(folder, f"evaluate/{dataset}", EvaluatePlan(digests, code_digest("mdsdi.pipeline.evaluate")))


def _report_plan(config: Config) -> ReportPlan:
    grid = config.grid
    sections = {name: backbone_section(config, name) for name in grid.datasets}
    backbones = {name: asdict(getattr(config, name)) for name in ("convnet", "resnet", *sections.values())}
    assets = [file_digest(PACKAGE / "reporting" / name) for name in ("published.csv", "report.html.jinja")]
    return ReportPlan(
        profile=grid.profile,
        datasets=grid.datasets,
        methods=grid.methods,
        ablations=grid.ablations,
        seeds=grid.seeds,
        draws=grid.draws,
        report=config.report,
        sections=sections,
        settings=backbones | config.method_values,
        code=digest([code_digest("mdsdi.pipeline.publish"), assets]),
    )
