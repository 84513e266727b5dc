"""Reading params.yaml and `-S key=value`, and editing the file without losing its comments."""

import io
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent

from mdsdi.errors import UserError, shortened
from mdsdi.settings import as_mapping
from mdsdi.spec.config import PARAMS_VERSION, merged
from mdsdi.spec.paths import PARAMS
from mdsdi.util.files import atomic, read_text

MOST_CHARACTERS = 1_000_000
DEEPEST = 32
# What a file of version 1 means by leaving these keys out.
DEFAULTS_OF_VERSION_1: dict[str, dict[str, Any]] = {
    "small_convnet": {"lr": 1e-2, "batch_size": 16},
    "compute": {"cudnn_tf32": False},
    "mmd": {"small_convnet_batch_size": None},
    "dann": {"small_convnet_steps_factor": 1},
    "cdann": {"small_convnet_steps_factor": 1},
    "iga": {"small_convnet_lambda_factor": 1.0},
    "ib_erm": {"small_convnet_ib_lambda_factor": 1.0},
    "ib_irm": {"small_convnet_lambda_factor": 1.0, "small_convnet_ib_lambda_factor": 1.0},
    "rdm": {"small_convnet_lambda_factor": 1.0, "small_convnet_late_lr": None},
    "adrmx": {"small_convnet_narrowest_head": None, "small_convnet_steps_factor": 1},
    "erm_plus_plus": {"small_convnet_linear_steps": None, "small_convnet_average_from": None},
}


def _check_structure(text: str, where: object) -> None:
    """Refuse what is too large, too deep or aliased, as soon as the parser meets it."""
    if len(text) > MOST_CHARACTERS:
        raise UserError(f"{where} has over {MOST_CHARACTERS:,} characters, which no settings need. Check the file.")
    depth = 0
    for event in YAML(typ="safe").parse(text):
        if isinstance(event, AliasEvent):
            raise UserError(
                f"{where} uses the alias *{event.anchor}, which can make `dvc exp run -S` do nothing. "
                "Write the value out."
            )
        if isinstance(event, CollectionStartEvent):
            depth += 1
        elif isinstance(event, CollectionEndEvent):
            depth -= 1
        _check_depth(depth, where)


def _check_depth(depth: int, where: object) -> None:
    if depth > DEEPEST:
        raise UserError(f"{where} is nested too deeply to read. No setting needs more than a few levels.")


def _load(text: str, where: object) -> Any:
    # ruamel follows YAML 1.2, as DVC does. PyYAML would read 5e-5 as text.
    try:
        _check_structure(text, where)
        return YAML(typ="safe").load(text)
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}," if mark else ""
        problem = getattr(error, "problem", None) or error
        fix = "Indent with spaces; give each key once."
        if "\xa0" in text:
            number = text.count("\n", 0, text.index("\xa0")) + 1
            fix = f"Line {number} holds a no-break space, as pasted text may; type a plain one."
        raise UserError(f"{where}{line} is not valid YAML: {problem}. {fix}") from None


def read_values(path: Path = PARAMS) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"There is no {path} here. Go to a pipeline project, or make one with `mdsdi init DIR`.")
    return in_present_version(as_mapping(_load(read_text(path), path), str(path)))


def in_present_version(values: dict[str, Any]) -> dict[str, Any]:
    """A file that names no version is of the first."""
    if str(values.get("version", 1)) != "1":
        return values
    own_methods = as_mapping(values.get("own_methods"), "own_methods")
    filled = {
        section: defaults | as_mapping(values.get(section), section)
        for section, defaults in DEFAULTS_OF_VERSION_1.items()
        if section not in own_methods
    }
    return values | filled | {"version": PARAMS_VERSION}


def overridden(values: dict[str, Any], assignments: Sequence[str]) -> dict[str, Any]:
    """`values` after each `section.key=value`. As in DVC, `+` or `++` may lead, and `~section.key` removes a key."""
    for given in assignments:
        assignment = given.removeprefix(f"{PARAMS}:")
        key, equals, text = assignment.lstrip("+~").partition("=")
        names = key.strip().split(".")
        _check_depth(len(names), f"-S {shortened(key)}")
        if assignment.startswith("~"):
            values = _without(values, names, given)
            continue
        if not equals or len(names) < 2:
            raise UserError(f"-S {given}: write section.key=value, such as mdsdi.lambda_D=0.5.")
        # A path_pattern may start with {column}, which YAML would take for a section.
        change: Any = text if re.match(r"\{[\w -]+(:0\dd?)?\}", text) else _load(text, f"-S {key}")
        for name in reversed(names):
            change = {name: change}
        values = merged(_with_long_entry(values, names), change)
    return values


def _without(values: object, names: list[str], assignment: str) -> dict[str, Any]:
    first, *deeper = names
    if not isinstance(values, dict) or first not in values:
        raise UserError(f"-S {assignment}: no such key is set, so it cannot be removed. Check its spelling.")
    if deeper:
        return values | {first: _without(values[first], deeper, assignment)}
    return {name: value for name, value in values.items() if name != first}


def _with_long_entry(values: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """Write out a dataset's `name: path`, if the key `names` is one of its options, so that the path is kept."""
    entries = values.get("own_datasets")
    if names[0] == "own_datasets" and len(names) > 2 and isinstance(entries, dict):
        source = entries.get(names[1])
        if isinstance(source, str):
            return merged(values, {"own_datasets": {names[1]: {"source": source}}})
    return values


@contextmanager
def editing(path: Path = PARAMS) -> Iterator[Any]:
    """Yield the file's content for changing in place. It is written only if the block succeeds."""
    read_values(path)
    yaml = YAML()
    yaml.width = 110
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.representer.add_representer(
        type(None), lambda dumper, _: dumper.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    document = yaml.load(read_text(path)) or yaml.map()
    yield document
    text = io.StringIO()
    yaml.dump(document, text)
    with atomic(path.resolve()) as draft:  # a link to a shared file stays one
        draft.write_bytes(text.getvalue().encode())
        shutil.copymode(path, draft)
