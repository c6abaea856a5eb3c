"""Hopping from header to header of a plain tar, ten times as fast as tarfile, which parses every field."""

import os
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

END_OF_TAR = bytes(tarfile.BLOCKSIZE)

_NAME, _SIZE, _KIND, _MAGIC = slice(0, tarfile.LENGTH_NAME), slice(124, 135), slice(156, 157), slice(257, 262)
_TAIL_BYTES = 3 * tarfile.RECORDSIZE  # holds the last header, its few lines of JSON, and the padding


class Member(NamedTuple):
    short_name: bytes
    end: int  # the offset at which the next one begins


def short_name(name: str) -> bytes:
    """As much of a name as its header holds."""
    return name.encode("ascii", "replace")[_NAME]


def members(path: Path) -> Iterator[Member]:
    """Up to the end, or to the first block that should be a header and is not."""
    with path.open("rb", buffering=0) as file:
        while (header := file.read(tarfile.BLOCKSIZE))[_MAGIC] == b"ustar":
            try:
                blocks = -(-abs(int(header[_SIZE], 8)) // tarfile.BLOCKSIZE)
            except ValueError:
                return
            end = file.seek(blocks * tarfile.BLOCKSIZE, os.SEEK_CUR)
            if header[_KIND] == tarfile.REGTYPE:  # the others extend the next header
                yield Member(header[_NAME].rstrip(b"\0"), end)


def last_name(path: Path) -> bytes | None:
    """The short name of the last member, if the tar ends as it should."""
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        blocks = list(iter(lambda: file.read(tarfile.BLOCKSIZE), b""))
    headers = [block for block in blocks if block[_MAGIC] == b"ustar"]
    return headers[-1][_NAME].rstrip(b"\0") if headers and blocks[-2:] == [END_OF_TAR] * 2 else None
