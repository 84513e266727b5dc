import os
from typing import Annotated

import typer

from mdsdi.util.errors import UserError


def gc(
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    cache: Annotated[bool, typer.Option("--cache", help="Clear the cache of `compare` and `train`.")] = False,
) -> None:
    """List, ask and remove: stored work that the grid no longer names, or outside a project, the cache."""
    from mdsdi.commands.configuration import dataset_cache
    from mdsdi.commands.gc import cache_garbage, find_garbage
    from mdsdi.planning.params import load_config
    from mdsdi.spec.paths import PARAMS
    from mdsdi.store import Store

    if PARAMS.is_file() and not cache:
        garbage, notes = find_garbage(load_config(), Store.open())
        if not (garbage or notes):
            print("The store holds nothing that the grid does not name. `mdsdi gc --cache` lists the cache.")
        afterwards = "DVC's cache may link to the same files; `dvc gc -w` frees those."
    else:
        store = dataset_cache()
        if yes and not cache and os.environ.get("MDSDI_STORE"):
            raise UserError(
                f"There is no {PARAMS} here, so all of MDSDI_STORE ({store.root}) would go, and projects may keep "
                "their runs in it. Add --cache if you mean that, or go to the project."
            )
        garbage, notes = cache_garbage(store)
        print(f"The cache {store.root} holds{':' if garbage else ' nothing.'}")
        afterwards = "They are computed again when needed. Models in --out folders are not touched."
    for note in notes:
        print(note)
    if not garbage:
        return
    for item in garbage:
        print(f"{item.size / 1e6:10,.1f} MB  {item.description}")
    if not yes:
        typer.confirm(
            f"Remove these {len(garbage):,} ({sum(item.size for item in garbage) / 1e6:,.1f} MB)?", abort=True
        )
    removed = sum(item.discard() for item in garbage)
    in_use = f" {len(garbage) - removed} in use stayed." if removed < len(garbage) else ""
    print(f"Removed {removed:,}.{in_use} {afterwards}")
