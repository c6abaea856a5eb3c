"""Kaldi's `key value` text files, however an editor or a spreadsheet saved them."""

import csv
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from recipe_guard.data.ledger import printable
from recipe_guard.data.text.lines import composed, read_filled_lines
from recipe_guard.data.text.lines import has_undecoded_bytes as has_undecoded_bytes

_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')


class Entry(NamedTuple):
    key: str
    value: str  # bytes that are not UTF-8 survive as surrogates, as they do in Python's file names
    source: str  # file:line
    unquoted: bool = False  # a spreadsheet's quotes were taken off the value
    open_quote: bool = False  # as on the first line of a spreadsheet's cell that has several


def read_entries(path: Path) -> Iterator[Entry]:
    name = printable(str(path))
    for number, line in read_filled_lines(path):
        yield _entry(line, f"{name}:{number}")


def read_ids(path: Path) -> Iterator[str]:
    """The id at the start of each line. One with a space in it, as a lhotse cut's may have, stands in quotes."""
    for entry in read_entries(path):
        spaced = _QUOTED_CELL.match(f"{entry.key} {entry.value}") if entry.key.count('"') == 1 else None
        yield spaced[1] if spaced else entry.key


def _entry(line: str, source: str) -> Entry:
    key, *rest = line.split(maxsplit=1)
    value = rest[0] if rest else ""
    if not value and (lone_cell := _QUOTED_CELL.fullmatch(key)) and lone_cell[1]:
        return Entry(printable(lone_cell[1]), "", source, unquoted=True)
    if '"' not in line or not line.startswith(f"{key}\t"):
        return Entry(printable(key), value, source)
    # A spreadsheet quotes either every cell, or those that hold a comma, a tab or a quote.
    quoted_value = _QUOTED_CELL.fullmatch(value)
    if _QUOTED_CELL.fullmatch(key) or (quoted_value and any(mark in quoted_value[1] for mark in '",\t')):
        key, *cells = next(csv.reader([line], "excel-tab")) if len(line) < csv.field_size_limit() else (key, value)
        return Entry(printable(key.strip() or '""'), "\t".join(cells).strip(), source, unquoted=True)
    return Entry(printable(key), value, source, open_quote=value.startswith('"') and value.count('"') % 2 == 1)


class Table:
    """A file's entries by key. The same line twice is harmless; two values for one key are a clash."""

    def __init__(self, path: Path, known_keys: Iterable[str] = ()) -> None:
        """A key that differs from one of the `known_keys` only in how its accents are stored is taken for that."""
        spellings = {composed(key): key for key in known_keys if not key.isascii()}
        self.entries: dict[str, Entry] = {}
        self.clashes: dict[str, Entry] = {}
        for entry in read_entries(path) if path.exists() else ():
            if spellings:
                entry = entry._replace(key=spellings.get(composed(entry.key), entry.key))
            first = self.entries.setdefault(entry.key, entry)
            if first is not entry and first.value.split() != entry.value.split():
                self.clashes.setdefault(entry.key, entry)
