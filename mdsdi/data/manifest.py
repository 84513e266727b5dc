"""A CSV, TSV or JSON Lines file with a path, a domain and a label for each image."""

import csv
import io
import json
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from mdsdi.data.example import Example, Source
from mdsdi.data.folder import tidy
from mdsdi.spec.data_config import OwnDataset
from mdsdi.util.errors import UserError, listed
from mdsdi.util.files import read_text

SEPARATORS = ",;\t|"
HEADER_SEARCH_LINES = 50
NumberedRow = tuple[int, dict[str, str]]


def read_manifest(path: Path, entry: OwnDataset) -> Source:
    """Every value stays text. A relative image path starts at the manifest's folder."""
    required = [_column(name) for name in (entry.image_column or "path", entry.domain_column, entry.label_column)]
    group = _column(entry.group_column or "group")
    if entry.group_column:
        required.append(group)
    text = read_text(path)
    is_json = text.lstrip().startswith(("{", "[{", "[\n"))
    examples = []
    for line, row in _json_rows(text, path) if is_json else _table_rows(text, path, required):
        for column in required[:3]:
            if not row.get(column):
                raise UserError(f"{path}, line {line}, has no {column}. Fill it in, or delete the line.")
        name, domain, label = (row[column] for column in required[:3])
        name = name.replace("\\", "/")
        examples.append(Example(domain, label, name, _locate(path.parent, name), row.get(group) or None))
    if not examples:
        raise UserError(f"{path} lists no image. Add a line for each, with {listed(required)}.")
    if entry.group_column and not any(example.group for example in examples):
        raise UserError(f"{path} has no value under {entry.group_column}. Fill that column, or drop group_column.")
    examples.sort(key=lambda example: example[:3])
    return Source("a manifest", examples, len(examples))


def _column(name: str) -> str:
    return "_".join(name.strip().lower().split())


def _locate(folder: Path, name: str) -> Path:
    file = folder / Path(name).expanduser()
    if name.isascii() or file.exists():
        return file
    decomposed = Path(unicodedata.normalize("NFD", str(file)))
    return decomposed if decomposed.exists() else file


def _json_rows(text: str, path: Path) -> Iterator[NumberedRow]:
    for line, content in enumerate(text.split("\n"), 1):
        if not content.strip():
            continue
        try:
            record = json.loads(content, parse_int=str, parse_float=str)
        except ValueError as error:
            raise UserError(f"{path}, line {line}, is not JSON ({error}). Write one object on each line.") from None
        if not isinstance(record, dict):
            raise UserError(f"{path}, line {line}, is no JSON object. Write one object on each line.")
        texts = {key: json.dumps(value) if isinstance(value, bool) else value for key, value in record.items()}
        yield line, {_column(key): tidy(value) for key, value in texts.items() if isinstance(value, str)}


def _find_header(lines: list[str], path: Path, required: list[str]) -> tuple[int, str, list[str]]:
    """The header's index, its separator and its columns. Title rows may come before it."""
    for index, line in enumerate(lines[:HEADER_SEARCH_LINES]):
        for separator in SEPARATORS:
            cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
            columns = [_column(cell) for cell in cells]
            if set(required) <= set(columns):
                return index, separator, columns
    first = next((line for line in lines if line.strip()), "")
    raise UserError(
        f"{path} has no header with the columns {listed(required)}; it starts with {first[:80]!r}. "
        "Rename the columns, or set image_column, domain_column and label_column."
    )


def _table_rows(text: str, path: Path, required: list[str]) -> Iterator[NumberedRow]:
    lines = text.split("\n")
    start, separator, columns = _find_header(lines, path, required)
    for column in {*required, "group"}:
        if columns.count(column) > 1:
            raise UserError(f"{path} has two columns named {column}. Rename one.")
    reader = csv.reader(io.StringIO("\n".join(lines[start:])), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            line, cells = start + reader.line_num, [tidy(cell) for cell in cells]
            if any(cells[len(columns) :]):
                raise UserError(
                    f"{path}, line {line}, has more cells than the header. Quote values that hold {separator!r}."
                )
            row = dict(zip(columns, cells, strict=False))
            if any(cells) and any(_column(row.get(column, "")) != column for column in required):
                yield line, row
    except csv.Error as error:
        raise UserError(f"{path}, line {start + reader.line_num}: {error}. Look for an unclosed quote.") from None
