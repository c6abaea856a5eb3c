"""Shuffling a manifest that is in the order of its ids. icefall's samplers shuffle only a buffer of cuts."""

import itertools
import os
import tempfile
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from lhotse.cut.set import deserialize_cut

from recipe_guard.common.files import numbered_lines

SMALLEST_BUFFER = 2000  # cuts. lhotse shuffles a manifest that fits its buffer whole
_SORTED_SHARE = 0.75  # of neighbours in order. A shuffled manifest has half


def needs_shuffling(path: Path) -> bool:
    try:
        ids = [orjson.loads(line)["id"] for _, line in itertools.islice(numbered_lines(path), SMALLEST_BUFFER + 1)]
        in_order = sum(first <= second for first, second in itertools.pairwise(ids))
    except (ValueError, KeyError, TypeError):  # reading it will name the line
        return False
    return len(ids) > SMALLEST_BUFFER and in_order > _SORTED_SHARE * SMALLEST_BUFFER


class ShuffledLines:
    """A lazy CutSet's data, in one fixed order. The lines lie in a temporary file, and only their places in memory."""

    def __init__(self, path: Path) -> None:
        self.path, self._file = path, tempfile.TemporaryFile()  # noqa: SIM115  # it lasts as long as the run
        self._ends, self._numbers = array("q", [0]), array("q")
        for number, line in numbered_lines(path):
            self._ends.append(self._ends[-1] + self._file.write(line))
            self._numbers.append(number)
        self._file.flush()
        self._order = np.random.RandomState(0).permutation(len(self._numbers))  # the same on every rank and version

    def line_number(self, position: int) -> int:
        return self._numbers[self._order[position]]

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[Any]:
        for row in self._order:
            start, end = self._ends[row], self._ends[row + 1]
            yield deserialize_cut(orjson.loads(os.pread(self._file.fileno(), end - start, start)))
