"""Starting a stage from the command line."""

import sys
from collections.abc import Callable

from mdsdi.errors import friendly_exit


def run_stage(stage: Callable[..., None]) -> None:
    with friendly_exit():
        stage(*sys.argv[1:])
