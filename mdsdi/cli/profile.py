from typing import Annotated, Any

import typer

from mdsdi.cli.options import comma_separated, seed_numbers

ANNOUNCED = (
    "grid.photo_backbone grid.digit_backbone convnet.steps small_convnet.steps resnet.steps frozen.steps "
    "report.under_test"
).split()


def profile(
    name: Annotated[str, typer.Argument(metavar="PROFILE", help="quick, digits, paper, modern, frozen or compare.")],
    datasets: Annotated[
        str | None, typer.Option(metavar="NAME,...", help="Such as pacs,vlcs. NAME=PATH adds your own.")
    ] = None,
    methods: Annotated[
        str | None, typer.Option(metavar="NAME,...", help="Such as erm,mdsdi. Leaves the ablations out.")
    ] = None,
    ablations: Annotated[
        str | None, typer.Option(metavar="NAME,...", help="Settings for the ablation tables, or all.")
    ] = None,
    seeds: Annotated[str | None, typer.Option(metavar="SEED,...", help="Such as 0,1.")] = None,
    steps: Annotated[
        int | None, typer.Option(metavar="COUNT", help="Set `steps` of the backbones that the grid uses.")
    ] = None,
    draws: Annotated[
        int, typer.Option(metavar="COUNT", help="Draws of random search. The first is params.yaml itself.")
    ] = 1,
    search: Annotated[
        str | None, typer.Option(metavar="NAME,...", help="Give the draws to these methods alone.")
    ] = None,
    sources: Annotated[
        str | None,
        typer.Option(metavar="COUNT|NAME,...", help="Train on every set of COUNT domains, or on those named."),
    ] = None,
    backbone: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Set `arch` of the photos' backbone, such as a Hub id.")
    ] = None,
    under_test: Annotated[
        str | None, typer.Option(metavar="NAME", help="The method that the paired tests set against the others.")
    ] = None,
    scale_warmups: Annotated[
        bool, typer.Option("--scale-warmups", help="Shorten the methods' warm-ups in step with the budget.")
    ] = False,
) -> None:
    """Rewrite `grid:` in params.yaml from a profile."""
    from mdsdi.commands.paper_ref import in_git_repository, write_paper_ref
    from mdsdi.pipeline.planning import list_optional_stages
    from mdsdi.planning.grid import distinct_runs, plan_stages, remarks
    from mdsdi.planning.planner import backbone_section
    from mdsdi.planning.profiles import Choices, apply_profile
    from mdsdi.spec.method_names import ABLATIONS
    from mdsdi.spec.params_file import read_values

    ablation_names = list(ABLATIONS) if ablations == "all" else comma_separated(ablations)
    choices = Choices(
        datasets=comma_separated(datasets),
        methods=comma_separated(methods),
        ablations=ablation_names,
        seeds=seed_numbers(seeds),
        steps=steps,
        draws=draws,
        searched=comma_separated(search),
        sources=int(sources) if sources and sources.isdecimal() else comma_separated(sources),
        backbone=backbone,
        under_test=under_test,
        scale_warmups=scale_warmups,
    )
    before = read_values()
    config = apply_profile(name, choices)
    stages = plan_stages(config)
    list_optional_stages(config, stages)
    if in_git_repository():
        write_paper_ref(config)
    for line in _changes(before, read_values()) + remarks(config, stages):
        print(line)
    sections = dict.fromkeys(backbone_section(config, dataset) for dataset in config.grid.datasets)
    budgets = ", ".join(f"{section}.steps = {getattr(config, section).steps:,}" for section in sections)
    print(f"Profile {name}: {len(distinct_runs(stages)):,} runs, with {budgets}. Next: dvc repro")


def _changes(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """The networks, budgets and tests that the profile replaced, which its name does not tell."""
    lines = []
    for name in ANNOUNCED:
        section, key = name.split(".")
        old, new = ((values.get(section) or {}).get(key) for values in (before, after))
        if old is not None and old != new:
            lines.append(f"{name} was {old}, and is now {'null' if new is None else new}.")
    return lines
