"""The `mdsdi` command. Each module holds one command, and imports what it needs when it is called."""

import typer

from mdsdi import __version__
from mdsdi.cli import data_check, gc, init, paper_ref, plan, predict, profile, runs, sweep, train
from mdsdi.util.errors import friendly_exit

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
data_app = typer.Typer(no_args_is_help=True, help="Look at a dataset.")
for command in (init.init, profile.profile, plan.plan, sweep.sweep, paper_ref.paper_ref, gc.gc):
    app.command(rich_help_panel="The pipeline")(command)
for single in (train.train, predict.predict):
    app.command(rich_help_panel="Without DVC")(single)
app.add_typer(runs.app, name="runs", rich_help_panel="The pipeline")
data_app.command()(data_check.check)
app.add_typer(data_app, name="data", rich_help_panel="Without DVC")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"mdsdi {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", callback=_print_version, is_eager=True, help="Print the version."),
) -> None:
    """mDSDI and 14 baselines for domain generalization."""


def main() -> None:
    with friendly_exit():
        app(prog_name="mdsdi")
