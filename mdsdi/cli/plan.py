from typing import Annotated

import typer

MOST_LISTED = 10


def plan(
    measure: Annotated[bool, typer.Option("--measure", help="Time every method, not one for each network.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="List every run.")] = False,
) -> None:
    """List the runs stored, unfinished, failed and still to train, with disk and time estimates."""
    from tabulate import tabulate

    from mdsdi.commands.estimate import estimate
    from mdsdi.planning.params import load_config
    from mdsdi.planning.status import run_statuses
    from mdsdi.store import STATES, Store

    config = load_config()
    runs = [(status, status.state) for status in run_statuses(config, Store.open())]
    states = list(STATES)
    if not any(found == "imported" for _, found in runs):
        states.remove("imported")
    counts = {
        dataset: [sum(run.stage.dataset == dataset and found == state for run, found in runs) for state in states]
        for dataset in config.grid.datasets
    }
    print(f"Profile {config.grid.profile}: {len(runs):,} runs.\n")
    totals = ["all", *map(sum, zip(*counts.values(), strict=True))]
    print(tabulate([*([dataset, *row] for dataset, row in counts.items()), totals], ["dataset", *states]))
    listed_states = STATES if everything else STATES[1:-1]
    for state in listed_states:
        chosen = [run for run, found in runs if found == state]
        shown = chosen if everything or state == "failed" else chosen[:MOST_LISTED]
        if chosen:
            print(f"\n{state.capitalize()}:")
        for run in shown:
            print(f"  {run.stage.label(run.run)}{run.remark}")
        if len(shown) < len(chosen):
            print(f"  and {len(chosen) - len(shown):,} more (--all lists them)")
    if missing := [run for run, state in runs if state not in ("stored", "imported")]:
        print(f"\n{estimate(missing, config, measure)}")
