"""Digests of the code that a stage runs, blind to comments, docstrings and layout."""

import ast
from functools import cache
from pathlib import Path

from mdsdi.errors import UserError
from mdsdi.files import digest

PACKAGE = Path(__file__).parent
# These decide what runs and where it is kept. They cannot change a number unless its inputs change too.
PLUMBING = frozenset(
    f"mdsdi.{name}"
    for name in (
        "code_digest config errors files plan progress project records runs search settings store "
        "data.catalogue methods.lookup training.signals"
    ).split()
)


def syntax_tree(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes(), str(path))
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{path} is not valid Python: {error}.") from None


def _canonical(node: object) -> object:
    """The tree as JSON. Unlike `ast.dump`, it is the same under every Python version."""
    if isinstance(node, list):
        return [_canonical(child) for child in node if not _is_docstring(child)]
    if isinstance(node, ast.AST):
        fields = {name: _canonical(value) for name, value in ast.iter_fields(node) if value not in (None, [])}
        return [type(node).__name__, fields]
    return repr(node)


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def module_path(module: str) -> Path:
    return PACKAGE.joinpath(*module.split(".")[1:]).with_suffix(".py")


@cache
def _inspect(path: Path, _modified: int) -> tuple[str, frozenset[str]]:
    """A file's own digest, and the modules of this package that it imports."""
    tree = syntax_tree(path)
    names: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            names.update([node.module, *(f"{node.module}.{alias.name}" for alias in node.names)])
    imported = frozenset(name for name in names if name.startswith("mdsdi.") and module_path(name).is_file())
    return digest(_canonical(tree)), imported


def code_digest(*roots: str | Path) -> str:
    """One digest for modules or files and all that they import from this package."""
    waiting = [module_path(root) if isinstance(root, str) else root for root in roots]
    found: dict[Path, str] = {}
    while waiting:
        path = waiting.pop()
        if path not in found:
            found[path], imported = _inspect(path, path.stat().st_mtime_ns)
            waiting += [module_path(module) for module in imported - PLUMBING]
    return digest(sorted(found.values()))
