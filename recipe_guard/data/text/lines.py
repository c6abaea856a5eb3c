"""The lines of a text file that a user wrote."""

import gzip
import json
import re
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path

from recipe_guard.common.errors import RecipeError
from recipe_guard.data.ledger import printable

MAX_LINE_CHARACTERS = 1_000_000

# `cat` leaves byte-order marks in mid-file, and DOS ends a file with Ctrl-Z.
_LINE_DEBRIS = "\ufeff\x1a"
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


def has_undecoded_bytes(text: str) -> bool:
    return not text.isascii() and _UNDECODED_BYTE.search(text) is not None


def composed(text: str) -> str:
    """macOS stores the accents of a file name apart from their letters, and a keyboard types them together."""
    return unicodedata.normalize("NFC", text)


def read_lines(path: Path, limit: int = MAX_LINE_CHARACTERS) -> Iterator[tuple[int, str]]:
    """Each line's number and its text, without the line ending, of a plain or gzipped file.

    Bytes that are not UTF-8 survive as surrogates, as they do in Python's file names.
    """
    opener = gzip.open if path.suffix == ".gz" else open
    name, number = printable(str(path)), 0
    try:
        with opener(path, "rb") as raw:
            encoding = json.detect_encoding(raw.read(4)).removesuffix("-sig")  # UTF-8, -16 or -32
        errors = "surrogateescape" if encoding == "utf-8" else "strict"
        with opener(path, "rt", encoding=encoding, errors=errors) as file:
            while line := file.readline(limit + 1):
                number += 1
                if len(line := line.rstrip("\n")) > limit:
                    raise RecipeError(
                        f"{name}:{number}: the line is longer than the limit of {limit:,} "
                        "characters. The file must have one entry on each line."
                    )
                if "\0" in line:
                    raise RecipeError(f"{name}:{number}: the line holds a NUL byte. Save the file as UTF-8 text.")
                yield number, line.strip(_LINE_DEBRIS)
    except UnicodeError as error:
        raise RecipeError(f"{name} starts as {encoding}, but breaks off: {error}. Save it as UTF-8.") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise RecipeError(f"{name} is damaged after line {number}: {error}. Write it again.") from None


def read_filled_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Those that are not blank, without the space around them."""
    for number, line in read_lines(path):
        if line := line.strip().strip(_LINE_DEBRIS).strip():
            yield number, line
