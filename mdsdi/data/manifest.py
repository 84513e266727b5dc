"""A CSV, TSV or JSON Lines file with a path, a domain and a label for each image."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from mdsdi.data.example import NO_SITE, Example, Source
from mdsdi.data.folder import locate, tidy
from mdsdi.spec.data_config import COMMAND_LINE_SECTION, OwnDataset, to_type
from mdsdi.util.errors import UserError, listed
from mdsdi.util.files import read_text

SEPARATORS = ",;\t|"
HEADER_SEARCH_LINES = 50
# {column}, or {column:03} for a number padded with zeros.
PLACEHOLDER = re.compile(r"\{([^{}:]+)(?::0(\d)d?)?\}")
NumberedRow = tuple[int, dict[str, str]]


class MissingColumnsError(UserError):
    missing: list[str]


def read_manifest(path: Path, entry: OwnDataset, section: str = COMMAND_LINE_SECTION) -> Source:
    """Every value stays text. A relative image path starts at the manifest's folder."""
    options, group = _options_by_column(entry), _column(entry.group_column or "group")
    try:
        return _read_rows(path, entry, section, options, group)
    except MissingColumnsError as error:
        if entry.domain_column != "domain" or error.missing != ["domain"]:
            raise
    del options["domain"]
    source = _read_rows(path, entry, section, options, group)
    option = to_type(section, "domain_column", "COLUMN")
    return replace(source, remarks=[f"{path.name} has no column `domain`. If another names the site: {option}"])


def _read_rows(path: Path, entry: OwnDataset, section: str, options: dict[str, str], group: str) -> Source:
    required = list(options)
    domain, label = _column(entry.domain_column), _column(entry.label_column)
    text = read_text(path)
    if not text.strip():
        raise UserError(f"{path} is empty. Save it again, with a line for each image.")
    is_json = text.lstrip().startswith(("{", "[{", "[\n"))
    examples: list[Example] = []
    for line, row in _json_rows(text, path) if is_json else _table_rows(text, path, options, section):
        if is_json and not examples and (missing := [c for c in required if c not in row and c != group]):
            raise _missing_columns(path, missing, row, options, section)
        for column in required:
            if not row.get(column) and options[column] != "group_column":
                raise UserError(f"{path}, line {line}, has no {column}. Fill it in, or delete the line.")
        name = _image_path(row, entry).replace("\\", "/")
        examples.append(
            Example(row.get(domain, NO_SITE), row[label], name, locate(path.parent, name), row.get(group) or None)
        )
    if not examples:
        raise UserError(f"{path} lists no image. Add a line for each, with {listed(required)}.")
    if entry.group_column and not any(example.group for example in examples):
        raise UserError(f"{path} has no value under {entry.group_column}. Fill that column, or drop group_column.")
    examples.sort(key=lambda example: example[:3])
    return Source("a manifest", examples, len(examples))


def _column(name: str) -> str:
    return "_".join(name.strip().lower().split())


def _options_by_column(entry: OwnDataset) -> dict[str, str]:
    """The columns that must be there, each with the option that names it."""
    if entry.path_pattern:
        wanted = [(found[1], "path_pattern") for found in PLACEHOLDER.finditer(entry.path_pattern)]
    else:
        wanted = [(entry.image_column or "path", "image_column")]
    wanted += [(entry.domain_column, "domain_column"), (entry.label_column, "label_column")]
    options = {_column(name): option for name, option in wanted}
    if entry.group_column:
        options.setdefault(_column(entry.group_column), "group_column")
    return options


def _image_path(row: dict[str, str], entry: OwnDataset) -> str:
    if entry.path_pattern:
        return PLACEHOLDER.sub(lambda found: row[_column(found[1])].zfill(int(found[2] or 0)), entry.path_pattern)
    return row[_column(entry.image_column or "path")]


def _missing_columns(
    path: Path, missing: list[str], found: Collection[str], options: dict[str, str], section: str
) -> MissingColumnsError:
    def fix(option: str) -> str:
        if option == "path_pattern":
            return f"correct it in {section}.path_pattern"
        built = to_type(section, "path_pattern", "images/{COLUMN}.png")
        return to_type(section, option, "COLUMN") + (f", or build it with {built}" if option == "image_column" else "")

    fixes = "".join(f"\n  {column}: {fix(options[column])}" for column in missing)
    columns = listed((name[:80] for name in found if name), 30) or "none"
    error = MissingColumnsError(
        f"{path} lacks the column(s) {listed(missing)}. Its header has: {columns}. Name the one that holds each.{fixes}"
    )
    error.missing = missing
    return error


def _json_rows(text: str, path: Path) -> Iterator[NumberedRow]:
    for line, content in enumerate(text.split("\n"), 1):
        if not content.strip():
            continue
        try:
            record = json.loads(content, parse_int=str, parse_float=str)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}, line {line}, is not JSON ({error}). Write one object on each line.") from None
        if not isinstance(record, dict):
            raise UserError(f"{path}, line {line}, is no JSON object. Write one object on each line.")
        texts = {key: json.dumps(value) if isinstance(value, bool) else value for key, value in record.items()}
        yield line, {_column(key): tidy(value) for key, value in texts.items() if isinstance(value, str)}


def _find_header(lines: list[str], path: Path, options: dict[str, str], section: str) -> tuple[int, str, list[str]]:
    """The header's index, its separator and its columns. Title rows may come before it."""
    likeliest: list[str] = []
    best = (0, 0)
    for index, line in enumerate(lines[:HEADER_SEARCH_LINES]):
        for separator in SEPARATORS:
            cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
            columns = [_column(cell) for cell in cells]
            if options.keys() <= set(columns):
                return index, separator, columns
            # The first of the widest rows, where no name is known. An index column's name may be empty.
            if any(columns) and (score := (len(options.keys() & columns), len(columns))) > best:
                best, likeliest = score, columns
    raise _missing_columns(path, [column for column in options if column not in likeliest], likeliest, options, section)


def _table_rows(text: str, path: Path, options: dict[str, str], section: str) -> Iterator[NumberedRow]:
    lines, required = text.split("\n"), list(options)
    start, separator, columns = _find_header(lines, path, options, section)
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
