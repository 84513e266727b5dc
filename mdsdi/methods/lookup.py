"""Methods by name. A method's settings can be read without importing it, and so without torch."""

import __future__

import ast
import importlib
import sys
import traceback
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from mdsdi.code_digest import syntax_tree
from mdsdi.errors import UserError, listed
from mdsdi.files import digest
from mdsdi.settings import MethodSettings

if TYPE_CHECKING:
    from mdsdi.methods.base import Method

# Each in the paper's order, with the name that tables print.
PAPER_METHODS = {
    name.lower(): name
    for name in "ERM IRM GroupDRO Mixup MLDG CORAL MMD DANN CDANN MTL SagNet ARM VREx RSC mDSDI".split()
}
ABLATIONS = {
    "di": "DI",
    "di_meta": "DI-Meta",
    "ds": "DS",
    "ds_meta": "DS-Meta",
    "dsdi_no_ld": "DSDI-Without L_D",
    "dsdi_no_meta": "DSDI-Without Meta",
    "dsdi_meta": "DSDI-Meta",
    "dsdi_meta_di": "DSDI-Meta DI",
    "mdsdi": "mDSDI-Meta DS",
}
CONTROLS = {"erm_two_backbones": "ERM, two backbones", "erm_dropout": "ERM, mDSDI's dropout"}
BUILT_IN = ABLATIONS | PAPER_METHODS | CONTROLS
MODULES = [*PAPER_METHODS, *CONTROLS]


def module_name(method: str) -> str:
    """The module that implements a method, which also names its section of params.yaml."""
    return "mdsdi" if method in ABLATIONS else method


def preset(method: str) -> dict[str, Any]:
    """The settings that a method's name fixes."""
    return {"ablation": method} if method in ABLATIONS else {}


def source_file(method: str, own_file: Path | None = None) -> Path:
    return own_file or Path(__file__).with_name(f"{module_name(method)}.py")


def settings_class(method: str, own_file: Path | None = None) -> type[MethodSettings]:
    """The file's `Settings`, made by running only the statements that this class needs."""
    path = source_file(method, own_file).resolve()
    return _settings_class(path, path.stat().st_mtime_ns)


@cache
def _settings_class(path: Path, _modified: int) -> type[MethodSettings]:
    return settings_in(_run(_statements_behind("Settings", syntax_tree(path).body), path, "settings"))


def settings_in(module: ModuleType) -> type[MethodSettings]:
    cls = getattr(module, "Settings", MethodSettings)
    if not (isinstance(cls, type) and issubclass(cls, MethodSettings) and "__dataclass_fields__" in vars(cls)):
        raise UserError(
            f"In {module.__file__}, write `@dataclass(frozen=True)` above `class Settings(MethodSettings)`; "
            "MethodSettings is in mdsdi.settings."
        )
    return cls


def method_class(method: str, own_file: Path | None = None) -> tuple[type["Method[Any]"], type[MethodSettings]]:
    """Import a method: the one subclass of `Method` that its file ends in, and its settings."""
    base = importlib.import_module("mdsdi.methods.base").Method
    if own_file:
        module = _run(syntax_tree(own_file).body, own_file, "method")
    else:
        module = importlib.import_module(f"mdsdi.methods.{module_name(method)}")
    defined = {
        cls
        for cls in vars(module).values()
        if isinstance(cls, type) and issubclass(cls, base) and cls.__module__ == module.__name__
    }
    final = [cls for cls in defined if not any(issubclass(other, cls) for other in defined - {cls})]
    if len(final) != 1:
        found = listed(sorted(cls.__name__ for cls in final)) or "none"
        raise UserError(f"{module.__file__} must define one subclass of mdsdi.methods.base.Method; it has {found}.")
    return final[0], settings_in(module)


def _bound_names(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.ClassDef | ast.FunctionDef):
        return {statement.name}
    names = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.alias):
            names.add((node.asname or node.name).split(".")[0])
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names


def _statements_behind(name: str, body: list[ast.stmt]) -> list[ast.stmt]:
    needed = {name, "*", *__future__.all_feature_names}
    while True:
        kept = [statement for statement in body if _bound_names(statement) & needed]
        used = {node.id for statement in kept for node in ast.walk(statement) if isinstance(node, ast.Name)}
        if used <= needed:
            return kept
        needed |= used


def _run(statements: list[ast.stmt], path: Path, purpose: str) -> ModuleType:
    module = ModuleType(f"_mdsdi_{purpose}_{digest(str(path))}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses resolve annotations through it
    try:
        exec(compile(ast.Module(statements, []), str(path), "exec"), vars(module))
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(f"{place}: {type(error).__name__}: {error}. Correct the file.") from error
    return module
