from typing import Annotated

import typer


def gc(yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False) -> None:
    """Remove stored runs and datasets that the grid no longer names, after listing them and asking."""
    from mdsdi.commands.gc import find_garbage
    from mdsdi.planning.params import load_config
    from mdsdi.store import Store

    garbage = find_garbage(load_config(), Store.open())
    if not garbage:
        print("The store holds nothing that the grid does not name.")
        return
    for item in garbage:
        print(f"{item.size / 1e6:10,.1f} MB  {item.description}")
    if not yes:
        typer.confirm(
            f"Remove these {len(garbage):,} ({sum(item.size for item in garbage) / 1e6:,.1f} MB)?", abort=True
        )
    removed = sum(item.discard() for item in garbage)
    in_use = f" {len(garbage) - removed} in use stayed." if removed < len(garbage) else ""
    print(f"Removed {removed:,}.{in_use} DVC's cache may link to the same files; `dvc gc -w` frees those.")
