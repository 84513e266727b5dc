from pathlib import Path
from typing import Annotated

import typer


def init(directory: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Make a ready pipeline project. In an existing one, take in an upgrade of mdsdi and keep your files."""
    from mdsdi.commands.init import make_project

    make_project(directory)
    print(f"{directory} is ready. Next: cd {directory} && dvc repro")
