"""Rows with named fields, from JSON lines or from a table as a program or a spreadsheet saved it."""

import csv
import itertools
import json
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from recipe_guard.common.console import plural
from recipe_guard.common.errors import RecipeError
from recipe_guard.common.files import Json
from recipe_guard.data.ledger import printable
from recipe_guard.data.text.lines import read_filled_lines, read_lines

_DELIMITERS = "\t,;|"
_MOST_LINES_ABOVE_A_HEADER = 50
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")

Line = tuple[int, str]


class Record(NamedTuple):
    source: str  # file:line
    fields: Json
    fault: str = ""  # why the row cannot be trusted; reads on from an id, and ends with the remedy


def _column_name(written: str) -> str:
    """`File Name` is `file_name`."""
    return "_".join(written.replace("-", " ").lower().split())


def read_json_records(path: Path) -> Iterator[Record]:
    """Of a file with an object on each line, or of one list of objects, whose rows are then counted from 1."""
    name = printable(str(path))
    if not _holds_a_list(path):
        for number, line in read_filled_lines(path):
            try:
                yield _json_record(f"{name}:{number}", _parse(line))
            except ValueError as error:
                reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                yield Record(f"{name}:{number}", {}, f"is not valid JSON ({reason}). Write one object on each line.")
        return
    try:
        rows = _parse("\n".join(line for _, line in read_lines(path, sys.maxsize - 1)))
    except ValueError as error:
        raise RecipeError(f"{name} is not valid JSON ({error}). Mend it, or write one object on each line.") from None
    assert isinstance(rows, list)
    yield from (_json_record(f"{name}:{number}", row) for number, row in enumerate(rows, start=1))


def _holds_a_list(path: Path) -> bool:
    starts = (line.lstrip()[0] for _, line in read_lines(path, sys.maxsize - 1) if line.strip())
    return next(starts, "") == "["


def _parse(text: str) -> object:
    value = json.loads(text)  # not orjson, which refuses the NaN that Python writes into a field of no interest
    if _ESCAPED_SURROGATE.search(text):
        json.dumps(value, ensure_ascii=False).encode(errors="surrogateescape")  # raises on half a character
    return value


def _json_record(source: str, row: object) -> Record:
    if isinstance(row, dict):
        return Record(source, row)
    return Record(source, {}, "is not a JSON object. Write one object on each line.")


def read_table_records(path: Path, keys: Collection[str], has_key: Callable[[str], object]) -> Iterator[Record]:
    """The header is the first line with a column among `keys`. `has_key` tells whether a line has a value of it."""
    name, lines = printable(str(path)), read_lines(path)
    header_line, delimiter, header = _find_header(lines, keys, name)
    if repeated := [column for column in header if column and header.count(column) > 1]:
        raise RecipeError(f"{name} has several columns named {printable(repeated[0])}. Rename or remove one.")
    keeps_quotes = delimiter == "\t" and '"' not in header_line
    for number, line, cells in _rows(lines, delimiter, has_key):
        if keeps_quotes and '"' in line:
            cells = _with_spoken_quotes(cells, line)
        if not any(map(str.strip, cells)) or line == header_line:  # `cat` repeats the header
            continue
        fault = ""
        if any(map(str.strip, cells[len(header) :])):
            fault = (
                f"has {plural(len(cells), 'cell')}, but the header has {len(header)}. "
                f"Put a cell that holds {delimiter!r} in double quotes."
            )
        yield Record(f"{name}:{number}", dict(zip(header, cells, strict=False)), fault)


def _find_header(lines: Iterator[Line], keys: Collection[str], name: str) -> tuple[str, str, list[str]]:
    for _, line in itertools.islice(lines, _MOST_LINES_ABOVE_A_HEADER):
        for delimiter in _DELIMITERS:
            header = [_column_name(cell.strip().strip('"')) for cell in _cells_of(line, delimiter)]
            if len(header) > 1 and any(column in keys for column in header):
                return line, delimiter, header
    raise RecipeError(
        f"{name} has no header that names a column {' or '.join(keys)} beside others. "
        "Add one, with commas, semicolons or tabs between the names."
    )


def _rows(
    lines: Iterable[Line], delimiter: str, has_key: Callable[[str], object]
) -> Iterator[tuple[int, str, list[str]]]:
    """A quoted cell may run over lines, but a quote that is never closed must not take in the rows below it."""
    held: list[Line] = []

    def one_by_one() -> Iterator[tuple[int, str, list[str]]]:
        yield from ((number, line, line.split(delimiter)) for number, line in held)
        held.clear()

    for number, line in lines:
        if held and has_key(line) and any(has_key(earlier) for _, earlier in held):
            yield from one_by_one()
        if not held and '"' not in line:
            yield number, line, line.split(delimiter)
            continue
        held.append((number, line))
        text = "\n".join(part for _, part in held)
        try:
            cells = _quoted_cells(text, delimiter)
        except csv.Error as error:
            if "end of data" not in str(error):
                yield from one_by_one()
        else:
            yield held[0][0], text, cells
            held.clear()
    yield from one_by_one()


def _quoted_cells(text: str, delimiter: str) -> list[str]:
    # csv takes the space after a closing quote for a fault.
    text = re.sub(f'" +(?=[{delimiter}]|$)', '"', text) if re.search(f'(^|[{delimiter}]) *"', text) else text
    return next(csv.reader([text], delimiter=delimiter, skipinitialspace=True, strict=True))


def _cells_of(line: str, delimiter: str) -> list[str]:
    try:
        return _quoted_cells(line, delimiter)
    except csv.Error:
        return line.split(delimiter)


def _with_spoken_quotes(cells: list[str], line: str) -> list[str]:
    """Common Voice quotes no cell, and a spreadsheet only one that needs it. Other quotes belong to the text."""
    as_written = line.split("\t")
    if len(as_written) != len(cells):
        return cells
    pairs = zip(cells, as_written, strict=True)
    return [written if written == f'"{cell}"' and "," not in cell else cell for cell, written in pairs]
