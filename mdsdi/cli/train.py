from pathlib import Path
from typing import Annotated

import typer

from mdsdi.cli.options import SOURCE_HELP, Assignments, settings_with_source


def train(
    data: Annotated[str, typer.Option(metavar="SOURCE", help=SOURCE_HELP)],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Receives model.safetensors and result.json.")],
    test_env: Annotated[
        str | None, typer.Option(metavar="DOMAIN", help="The domain to hold out. Without one, all train.")
    ] = None,
    method: Annotated[
        str, typer.Option(metavar="NAME|FILE.py", help="A method's name, or the Python file of your own.")
    ] = "mdsdi",
    seed: Annotated[int, typer.Option(metavar="NUMBER", min=0)] = 0,
    assignments: Assignments = None,
    params: Annotated[
        Path | None, typer.Option(metavar="FILE.yaml", help="Start from this params.yaml, not from the defaults.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace another finished run in DIR.")] = False,
) -> None:
    """Train one run, without DVC or git. Repeat the command to resume it."""
    from mdsdi.commands.train import train_single
    from mdsdi.planning.params import parse_config
    from mdsdi.spec.config import merged
    from mdsdi.spec.method_names import RESERVED
    from mdsdi.util.machine import usable_cores

    values, dataset = settings_with_source(data, params, assignments)
    if method.endswith(".py"):
        file, method = Path(method), Path(method).stem.replace("-", "_")
        method = f"my_{method}" if method in RESERVED else method
        values = merged(values, {"own_methods": {method: str(file)}})
    # Alone, a run may have every core.
    threads = max(1, usable_cores() // parse_config(values).compute.processes)
    config = parse_config(merged({"compute": {"threads": threads}}, values))
    train_single(config, dataset, test_env, method, seed, out, force)
