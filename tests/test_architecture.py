import ast
import subprocess
import sys

import pytest

from tests.harness import ROOT

# A folder may import those after it. The modules at the top of the package are shared by all.
LAYERS = ["cli", "pipeline", "reporting", "training", "evaluation", "methods", "models", "data"]
# Settings are checked against the methods and the catalogue.
ALLOWED_FROM_THE_TOP = {"mdsdi.methods.lookup", "mdsdi.methods", "mdsdi.data.catalogue"}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def layer(module):
    parts = module.split(".")
    return parts[1] if parts[0] == "mdsdi" and len(parts) > 1 and parts[1] in LAYERS else None


@pytest.mark.parametrize("folder", LAYERS)
def test_imports_run_one_way(folder):
    used = {module for file in (ROOT / "mdsdi" / folder).rglob("*.py") for module in imports(file)}
    assert used
    assert {layer(module) for module in used} <= {None, *LAYERS[LAYERS.index(folder) :]}
    if folder in ("methods", "models"):
        assert not {module for module in used if layer(module) == "data" or module.startswith(("accelerate", "dvc"))}


def test_the_shared_modules_import_no_layer():
    files = [file for file in (ROOT / "mdsdi").glob("*.py") if not file.name.startswith("__")]
    assert {module for file in files for module in imports(file) if layer(module)} <= ALLOWED_FROM_THE_TOP


def test_planning_tables_and_help_import_no_torch():
    stages = "; ".join(f"import stages.{file.stem}" for file in (ROOT / "stages").glob("[!_]*.py"))
    script = (
        f"{stages}; import sys, mdsdi.cli, mdsdi.reporting.html, mdsdi.pipeline.estimate, mdsdi.pipeline.sweep; "
        "from mdsdi.params_file import load_config; from mdsdi.plan import plan_cells; plan_cells(load_config()); "
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "False\n"
