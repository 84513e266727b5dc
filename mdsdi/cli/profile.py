from typing import Annotated

import typer

from mdsdi.cli.options import comma_separated, seed_numbers


def profile(
    name: Annotated[str, typer.Argument(metavar="PROFILE", help="quick, digits, paper, modern or compare.")],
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
) -> None:
    """Rewrite `grid:` in params.yaml from a profile."""
    from mdsdi.commands.paper_ref import in_git_repository, write_paper_ref
    from mdsdi.pipeline.planning import list_optional_stages
    from mdsdi.planning.grid import distinct_runs, plan_stages
    from mdsdi.planning.planner import backbone_section
    from mdsdi.planning.profiles import Choices, apply_profile
    from mdsdi.spec.method_names import ABLATIONS

    ablation_names = list(ABLATIONS) if ablations == "all" else comma_separated(ablations)
    choices = Choices(
        comma_separated(datasets), comma_separated(methods), ablation_names, seed_numbers(seeds), steps, draws
    )
    config = apply_profile(name, choices)
    list_optional_stages(config, plan_stages(config))
    if in_git_repository():
        write_paper_ref(config)
    sections = dict.fromkeys(backbone_section(config, dataset) for dataset in config.grid.datasets)
    budgets = ", ".join(f"{section}.steps = {getattr(config, section).steps:,}" for section in sections)
    print(f"Profile {name}: {len(distinct_runs(plan_stages(config))):,} runs, with {budgets}. Next: dvc repro")
