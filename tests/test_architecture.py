"""What import-linter cannot see: what is imported when, and that the documented names exist."""

import pkgutil
import re
import subprocess
import sys
import tomllib

from packaging.requirements import Requirement

import mdsdi
from tests.harness import ROOT


def test_the_stages_tables_and_help_import_no_torch():
    stages = "; ".join(f"import stages.{file.stem}" for file in (ROOT / "stages").glob("[!_]*.py"))
    script = (
        f"{stages}; import sys, mdsdi.cli, mdsdi.reporting.html; "
        "mdsdi.cli.app(['--help'], standalone_mode=False); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).endswith("\nFalse\n")


def test_the_api_page_lists_what_the_package_exports_and_nothing_that_is_missing():
    listed = set(re.findall(r"`(mdsdi\.[\w.]+)`", (ROOT / "docs/api.md").read_text()))
    assert all(callable(pkgutil.resolve_name(name)) for name in listed)
    assert {f"mdsdi.{name}" for name in mdsdi.__all__} - listed == {"mdsdi.__version__"}


def test_the_floor_of_timm_has_local_folders():
    """`local-dir:`, by which we build a timm model from its configuration, came in 1.0.16."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    [timm] = map(Requirement, project["optional-dependencies"]["timm"])
    assert "1.0.15" not in timm.specifier and "1.0.16" in timm.specifier
