"""What import-linter cannot see: what is imported when, and that the released names still lead somewhere."""

import importlib
import json
import pkgutil
import re
import subprocess
import sys

import pytest

import mdsdi
from tests.harness import ROOT

RELEASED_NAMES = json.loads((ROOT / "tests/stored/v1/names.json").read_text())


def test_the_stages_tables_and_help_import_no_torch():
    stages = "; ".join(f"import stages.{file.stem}" for file in (ROOT / "stages").glob("[!_]*.py"))
    script = (
        f"{stages}; import sys, mdsdi.cli, mdsdi.reporting.html; "
        "mdsdi.cli.app(['--help'], standalone_mode=False); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).endswith("\nFalse\n")


@pytest.mark.filterwarnings("ignore:mdsdi.* is now")
def test_every_released_function_and_class_can_be_imported():
    modules = {name: importlib.import_module(name) for name in RELEASED_NAMES}
    names = [(module, name) for module, listing in RELEASED_NAMES.items() for name in listing.split()]
    assert [(module, name) for module, name in names if not callable(getattr(modules[module], name, None))] == []


def test_an_old_name_warns_of_its_successor(tmp_path):
    from mdsdi.planning.grid import TrainStage
    from mdsdi.store import Store

    with pytest.warns(DeprecationWarning, match="mdsdi.plan.Cell is now mdsdi.planning.grid.TrainStage"):
        from mdsdi.plan import Cell
    assert Cell is TrainStage
    with pytest.warns(DeprecationWarning, match="being_trained"):
        assert Store(tmp_path).slot("key").taken is False
    with pytest.raises(ImportError):
        from mdsdi.plan import nothing  # noqa: F401


def test_the_api_page_lists_what_the_package_exports_and_nothing_that_is_missing():
    listed = set(re.findall(r"`(mdsdi\.[\w.]+)`", (ROOT / "docs/api.md").read_text()))
    assert all(callable(pkgutil.resolve_name(name)) for name in listed)
    assert {f"mdsdi.{name}" for name in mdsdi.__all__} - listed == {"mdsdi.__version__"}
