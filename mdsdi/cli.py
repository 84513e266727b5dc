"""The `mdsdi` command. Each feature's cli.py wraps its functions, and imports them only when they are called."""

from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from mdsdi import __version__
from mdsdi.comparison import cli as comparison
from mdsdi.data import cli as data
from mdsdi.errors import friendly_exit
from mdsdi.evaluation import cli as evaluation
from mdsdi.execution import cli as execution
from mdsdi.new_site import cli as new_site
from mdsdi.pipeline import cli as pipeline
from mdsdi.reporting import cli as reporting
from mdsdi.training import cli as training
from mdsdi.util.encoding import restart_in_utf8
from mdsdi.util.machine import keep_freed_memory


class _PlainHelp:
    """A flag takes no value, and an argument's name says what it is. typer would print a type beside each."""

    def get_params(self, ctx: Any) -> Any:
        parameters = super().get_params(ctx)  # type: ignore[misc]
        for parameter in parameters:
            if getattr(parameter, "is_flag", True):
                parameter.display_type_rich = lambda ctx: None
        return parameters


class _Command(_PlainHelp, TyperCommand):
    pass


class _Group(_PlainHelp, TyperGroup):
    pass


app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, cls=_Group)
data_app = typer.Typer(no_args_is_help=True, help="Look at a dataset.")
PANELS: dict[str, list[Callable[..., None]]] = {
    "The pipeline": [pipeline.init, pipeline.profile, pipeline.plan, execution.sweep, pipeline.paper_ref, pipeline.gc],
    "Without DVC": [
        comparison.compare,
        training.train,
        evaluation.evaluate,
        evaluation.predict,
        evaluation.export,
        new_site.embed,
        reporting.import_domainbed,
        execution.doctor,
    ],
    "At a new site": [new_site.inspect, new_site.adapt, new_site.explain],
}
for panel, commands in PANELS.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)
data_app.command()(data.check)
data_app.command()(new_site.audit)
app.add_typer(reporting.app, name="runs", rich_help_panel="The pipeline", cls=_Group)
app.add_typer(data_app, name="data", rich_help_panel="Without DVC", cls=_Group)
for registered in (*app.registered_commands, *data_app.registered_commands, *reporting.app.registered_commands):
    registered.cls = _Command


def _print_version(asked: bool) -> None:
    if asked:
        print(f"mdsdi {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", callback=_print_version, is_eager=True, help="Print the version."),
) -> None:
    """Domain generalization: mDSDI, its baselines and their successors, on benchmarks or on your own images."""


def main() -> None:
    restart_in_utf8()
    keep_freed_memory()  # here and in workers; a program that imports mdsdi keeps its own allocator
    with friendly_exit():
        app(prog_name="mdsdi")
