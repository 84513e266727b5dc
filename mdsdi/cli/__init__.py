"""The `mdsdi` command. Each module holds one command, and imports what it needs when it is called."""

from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from mdsdi import __version__
from mdsdi.cli import (
    compare,
    data_check,
    doctor,
    evaluate,
    export,
    features,
    gc,
    import_domainbed,
    init,
    new_site,
    paper_ref,
    plan,
    predict,
    profile,
    runs,
    sweep,
    train,
)
from mdsdi.util.encoding import restart_in_utf8
from mdsdi.util.errors import friendly_exit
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
for command in (init.init, profile.profile, plan.plan, sweep.sweep, paper_ref.paper_ref, gc.gc):
    app.command(rich_help_panel="The pipeline")(command)
for single in (
    compare.compare,
    train.train,
    evaluate.evaluate,
    predict.predict,
    export.export,
    features.embed,
    import_domainbed.import_domainbed,
    doctor.doctor,
):
    app.command(rich_help_panel="Without DVC")(single)
for at_a_site in (new_site.inspect, new_site.adapt):
    app.command(rich_help_panel="At a new site")(at_a_site)
data_app.command()(data_check.check)
data_app.command()(features.audit)
app.add_typer(runs.app, name="runs", rich_help_panel="The pipeline", cls=_Group)
app.add_typer(data_app, name="data", rich_help_panel="Without DVC", cls=_Group)
for registered in (*app.registered_commands, *data_app.registered_commands, *runs.app.registered_commands):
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
