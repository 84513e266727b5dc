"""Reading params.yaml and `-S key=value`, and editing the file without losing its comments."""

import io
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.events import AliasEvent

from mdsdi.settings import as_mapping
from mdsdi.spec.config import merged
from mdsdi.spec.paths import PARAMS
from mdsdi.util.errors import UserError
from mdsdi.util.files import atomic, read_text


def _load(text: str, where: object) -> Any:
    # ruamel follows YAML 1.2, as DVC does. PyYAML would read 5e-5 as text.
    try:
        aliases = [event for event in YAML(typ="safe").parse(text) if isinstance(event, AliasEvent)]
        values = YAML(typ="safe").load(text)
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}," if mark else ""
        problem = getattr(error, "problem", None) or error
        fix = "Indent with spaces; give each key once."
        if "\xa0" in text:
            number = text.count("\n", 0, text.index("\xa0")) + 1
            fix = f"Line {number} holds a no-break space, as pasted text may; type a plain one."
        raise UserError(f"{where}{line} is not valid YAML: {problem}. {fix}") from None
    except RecursionError:
        raise UserError(f"{where} is nested too deeply to read. No setting needs more than a few levels.") from None
    if aliases:
        raise UserError(
            f"{where} uses the alias *{aliases[0].anchor}, which can make `dvc exp run -S` do nothing. "
            "Write the value out."
        )
    return values


def read_values(path: Path = PARAMS) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"There is no {path} here. Go to a pipeline project, or make one with `mdsdi init DIR`.")
    return as_mapping(_load(read_text(path), path), str(path))


def overridden(values: dict[str, Any], assignments: Sequence[str]) -> dict[str, Any]:
    """`values` after each `section.key=value`."""
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or "." not in key:
            raise UserError(f"-S {assignment}: write section.key=value, such as mdsdi.lambda_D=0.5.")
        # A path_pattern may start with {column}, which YAML would take for a section.
        change: Any = text if re.match(r"\{[\w -]+(:0\dd?)?\}", text) else _load(text, f"-S {key}")
        names = key.strip().split(".")
        for name in reversed(names):
            change = {name: change}
        values = merged(_with_long_entry(values, names), change)
    return values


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
