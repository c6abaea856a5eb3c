"""Shuffling a manifest that is in some order. icefall's samplers shuffle only a buffer of cuts."""

import itertools
import os
import tempfile
from array import array
from bisect import bisect
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from lhotse.cut.set import deserialize_cut

from recipe_guard.common.files import numbered_lines

SMALLEST_BUFFER = 2000  # cuts. lhotse shuffles a manifest that fits its buffer whole
_KEYS = ("id", "duration")
_LARGEST_GAP = 0.1  # between two distributions. Random samples of that size pass it less than once in 10^8 times


def needs_shuffling(path: Path) -> bool:
    """Whether its two ends differ in their ids or lengths, as when it is sorted, or one corpus follows another."""
    lines = (line for _, line in numbered_lines(path))
    first = list(itertools.islice(lines, SMALLEST_BUFFER))
    if not (rest := deque(lines, maxlen=SMALLEST_BUFFER)):
        return False
    try:
        ends = [list(map(orjson.loads, end)) for end in (first, [*first, *rest][-SMALLEST_BUFFER:])]
        return any(_gap(*(sorted(cut.get(key, 0) for cut in end) for end in ends)) > _LARGEST_GAP for key in _KEYS)
    except (ValueError, AttributeError, TypeError):  # reading it will name the line
        return False


def _gap(first: list[Any], last: list[Any]) -> float:
    """Kolmogorov and Smirnov's, of two sorted samples of one size."""
    return max(abs(bisect(first, value) - bisect(last, value)) for value in first + last) / len(first)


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
