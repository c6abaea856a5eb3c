"""All that is kept in memory of a Shar corpus: for each cut, its duration and whether to use it."""

import hashlib
import itertools
import logging
from array import array
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recipe_guard.common.budget import Amount
from recipe_guard.common.console import progress, some
from recipe_guard.common.faults import Fault
from recipe_guard.common.files import Json
from recipe_guard.data.shar.shards import Damage, Shard
from recipe_guard.data.shar.survey import read_manifest, survey

log = logging.getLogger(__name__)

Rows = NDArray[np.int64]

# Counting a tar's entries takes a seek for each. A mistake in writing shards shows in any few of them.
_SHARDS_COUNTED_IN_FULL = 16


class Catalog:
    """Cuts are numbered through all shards, in rows. `choose(shard, cuts)` says which of a shard's are wanted."""

    def __init__(
        self,
        shards: Sequence[Shard],
        choose: Callable[[Shard, list[Json]], Sequence[bool]] | None = None,
        name_of: Callable[[Json], str] = itemgetter("id"),
    ) -> None:
        self.shards, self._name_of = shards, name_of
        self.lost: list[Fault] = []  # wanted, but in the damaged part of a shard
        self.unlisted: list[Fault] = []  # lost with their manifest, so that `choose` never saw them
        self.known_counts: list[int] = []  # of each shard's cuts, listed or not
        seconds, usable, hashes, counts, ids = array("d"), array("b"), array("q"), [], hashlib.sha256()
        stride = -(-len(shards) // _SHARDS_COUNTED_IN_FULL)
        for number, shard in enumerate(progress(shards, "Checking shards", len(shards))):
            found = survey(shard, count_entries=number % stride == 0)
            wanted = choose(shard, found.cuts) if choose else [True] * len(found.cuts)
            if found.damage:
                cut_off = itertools.compress(found.cuts[found.readable :], wanted[found.readable :])
                lost = [_fault(name_of(cut), cut["duration"], found.damage) for cut in cut_off]
                unlisted = [_fault(*cut, found.damage) for cut in found.unlisted.items()]
                self.lost += lost
                self.unlisted += unlisted
                log.warning(f"{found.damage.reason}. {cost_of(lost + unlisted)}")
            names = [cut["id"] for cut in itertools.compress(found.cuts[: found.readable], wanted)]
            ids.update(ascii(names).encode())
            hashes.extend(map(hash, names))
            seconds.extend(cut["duration"] for cut in found.cuts)
            usable.extend(is_wanted and index < found.readable for index, is_wanted in enumerate(wanted))
            counts.append(len(found.cuts))
            self.known_counts.append(len(found.cuts) + len(found.unlisted))
        self.seconds, self.usable = np.array(seconds, dtype=float), np.array(usable, dtype=bool)
        self.starts = np.cumsum([0, *counts])  # the first row of each shard, and the end
        ids.update(self.seconds[self.usable].tobytes())
        self.fingerprint = ids.hexdigest()[:20]
        self.repeated_ids = len(hashes) - len(np.unique(hashes))

    def read(self, rows: Rows) -> Iterator[Any]:
        """For each row, lhotse's cut or a `Fault`. The rows of one shard must stand together, and rise."""
        numbers = self._shard_of(rows)
        edges = [0, *(np.flatnonzero(np.diff(numbers)) + 1), len(rows)] if len(rows) else []
        for first, last in itertools.pairwise(edges):
            shard, indices = self.shards[numbers[first]], (rows[first:last] - self.starts[numbers[first]]).tolist()
            listed = None
            for row, index, cut in zip(rows[first:last], indices, shard.read(indices), strict=True):
                if isinstance(cut, Damage):
                    listed = read_manifest(shard.cuts)[0] if listed is None else listed
                    name = self._name_of(listed[index]) if index < len(listed) else f"{shard.cuts}:{index + 1}"
                    cut = _fault(name, self.seconds[row], cut)
                yield cut

    def listed(self, row: int) -> Json:
        """One cut as its manifest has it, at the cost of reading that manifest."""
        number = int(self._shard_of(row))
        return read_manifest(self.shards[number].cuts)[0][int(row - self.starts[number])]

    def _shard_of(self, rows: Any) -> Any:
        return np.searchsorted(self.starts, rows, side="right") - 1


def cost_of(faults: Sequence[Fault]) -> str:
    amount = Amount(len(faults), sum(fault.seconds for fault in faults))
    return f"That costs {amount}: {some([fault.id for fault in faults])}." if faults else "No lost cut can be named."


def _fault(name: str, seconds: float, damage: Damage) -> Fault:
    return Fault(name, damage.code, damage.detail, float(seconds))
