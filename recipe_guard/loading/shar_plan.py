"""Who reads which cuts in an epoch, and in which batches.

It all follows from the durations and a seed. So every rank knows how many batches the others have without asking
them, and a resumed run finds its place without reading what came before.
"""

import hashlib
import itertools
import logging
import random
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recipe_guard.common.budget import Amount
from recipe_guard.common.console import progress, some
from recipe_guard.common.corpora import Corpora
from recipe_guard.common.faults import Fault
from recipe_guard.common.files import Json
from recipe_guard.common.mixture import Mixture, Rows
from recipe_guard.data.shar import Damage, Shard, Survey, read_manifest, survey
from recipe_guard.loading.buckets import Buckets

log = logging.getLogger(__name__)


Mask = NDArray[np.bool_]
Reader = tuple[int, int]  # a rank, and one of its workers

# Counting a tar's entries takes a seek for each. A mistake in writing shards shows in any few of them.
_SHARDS_COUNTED_IN_FULL = 16


class Catalog:
    """Cuts are numbered through all shards, in rows. `choose(number, survey)` says which of a shard's are wanted."""

    def __init__(
        self,
        shards: Sequence[Shard],
        choose: Callable[[int, Survey], Sequence[bool]],
        name_of: Callable[[Json], str] = itemgetter("id"),
        corpora: Corpora | None = None,
    ) -> None:
        self.shards, self._name_of, self.mixture = shards, name_of, Mixture(corpora or {})
        self.lost: list[Fault] = []  # in the damaged part of a shard, and wanted or no longer listed
        seconds, usable, hashes, counts, ids = array("d"), array("b"), array("q"), [], hashlib.sha256()
        stride = -(-len(shards) // _SHARDS_COUNTED_IN_FULL)
        for number, shard in enumerate(progress(shards, "Checking shards", len(shards))):
            found = survey(shard, count_entries=number % stride == 0)
            wanted = choose(number, found)
            if found.damage:
                cut_off = itertools.compress(found.cuts[found.readable :], wanted[found.readable :])
                named = [*((name_of(cut), cut["duration"]) for cut in cut_off), *found.unlisted.items()]
                lost = [found.damage.fault(shard.id_prefix + name, length) for name, length in named]
                self.lost += lost
                log.warning(f"{found.damage.reason}. {cost_of(lost)}")
            names = []
            for row, cut in itertools.compress(enumerate(found.cuts[: found.readable], start=len(seconds)), wanted):
                names.append(cut["id"])
                self.mixture.add(row, shard.id_prefix + name_of(cut), cut["duration"])
            ids.update(ascii(names).encode())
            hashes.extend(map(hash, names))
            seconds.extend(cut["duration"] for cut in found.cuts)
            usable.extend(is_wanted and index < found.readable for index, is_wanted in enumerate(wanted))
            counts.append(len(found.cuts))
        self.seconds, self.usable = np.array(seconds, dtype=float), np.array(usable, dtype=bool)
        self.starts = np.cumsum([0, *counts])  # the first row of each shard, and the end
        ids.update(self.seconds[self.usable].tobytes())
        self.fingerprint = ids.hexdigest()[:20]
        self.repeated_ids = len(hashes) - len(np.unique(hashes))

    def streams(self, batching: "Batching", epoch: int) -> list[Rows]:
        """For each corpus, the rows of an epoch, shard by shard."""

        def by_shuffled_shards(rows: Rows, seed: str) -> Rows:
            pieces = np.split(rows, np.searchsorted(rows, self.starts[1:-1]))
            if batching.shuffle:
                random.Random(seed).shuffle(pieces)
            return np.concatenate(pieces)

        return self.mixture.streams(epoch, batching.seed, by_shuffled_shards)

    def read(self, rows: Rows) -> Iterator[Any]:
        """For each row, lhotse's cut or a `Fault`. A shard is read from its front for each run of rising rows."""
        numbers = self._shard_of(rows)
        starts_a_run = (np.diff(numbers) != 0) | (np.diff(rows) <= 0)
        edges = [0, *(np.flatnonzero(starts_a_run) + 1), len(rows)] if len(rows) else []
        for first, last in itertools.pairwise(edges):
            shard, indices = self.shards[numbers[first]], (rows[first:last] - self.starts[numbers[first]]).tolist()
            listed = None
            for row, index, cut in zip(rows[first:last], indices, shard.read(indices), strict=True):
                if isinstance(cut, Damage):
                    listed = read_manifest(shard.cuts)[0] if listed is None else listed
                    name = self._name_of(listed[index]) if index < len(listed) else f"{shard.cuts}:{index + 1}"
                    cut = cut.fault(shard.id_prefix + name, self.seconds[row])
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


@dataclass(frozen=True)
class Batching:
    buckets: Buckets
    buffer_size: int  # cuts, for each reader
    seed: int
    shuffle: bool = True


class Plan:
    """The stream of each corpus is cut into equal parts, one for each worker of each rank.

    A part may begin inside a shard, so uneven or too few shards leave no reader idle. A reader's share is its parts,
    evenly interleaved.
    """

    def __init__(
        self, catalog: Catalog, streams: Sequence[Rows], batching: Batching, epoch: int, ranks: int, workers: int
    ) -> None:
        self._catalog, self._batching, self._workers = catalog, batching, workers
        self._seed, self._stream_numbers = f"{batching.seed}-{epoch}", range(len(streams))
        self._shares: dict[Reader, Rows] = {}
        self._stream_of: dict[Reader, Rows] = {}  # each place of a share
        readers = itertools.product(range(ranks), range(workers))
        for reader, *parts in zip(readers, *(np.array_split(rows, ranks * workers) for rows in streams), strict=True):
            self._shares[reader], self._stream_of[reader] = _interleaved(parts)
        counts = [batching.buckets.count_batches(catalog.seconds[share]) for share in self._shares.values()]
        self._batch_counts = np.reshape(counts, (ranks, workers))
        self.steps = int(self._batch_counts.sum(axis=1).max())  # of the rank that has the most

    def streams_after(self, step: int) -> list[Rows]:
        """What no rank has had by then."""
        rests = [self._parts(reader, self._rest(step, *reader)[0]) for reader in self._shares]
        return [np.concatenate(parts) for parts in zip(*rests, strict=True)]

    def read(self, first_step: int, rank: int, process: int) -> Iterator[tuple[int, list[Any]]]:
        """For one process of a DataLoader: each batch's number in this pass, and its cuts or `Fault`s.

        It reads each part of its share once, from front to back.
        """
        if not len(coming := self._turns(rank)[first_step:]):
            return
        # A DataLoader asks its first process first, so that one stands for the worker whose turn it is.
        worker = (int(coming[0]) + process) % self._workers
        is_due, batches = self._rest(first_step, rank, worker)
        cuts = [self._catalog.read(rows) for rows in self._parts((rank, worker), is_due)]
        stream_of = self._stream_of[rank, worker]
        arriving = ((int(place), next(cuts[stream_of[place]])) for place in np.flatnonzero(is_due))
        buffer: dict[int, Any] = {}
        for number, places in zip(np.flatnonzero(coming == worker), batches, strict=True):
            for place in places:
                while place not in buffer:
                    buffer.update([next(arriving)])
            yield int(number), [buffer.pop(place) for place in places]

    def _parts(self, reader: Reader, is_due: Mask) -> list[Rows]:
        return [self._shares[reader][is_due & (self._stream_of[reader] == number)] for number in self._stream_numbers]

    def _turns(self, rank: int) -> Rows:
        """The worker of each of the rank's steps. As in a DataLoader, they take turns while they have batches."""
        counts = self._batch_counts[rank]
        return np.nonzero(np.arange(counts.max())[:, None] < counts)[1]

    def _rest(self, step: int, rank: int, worker: int) -> tuple[Mask, Iterator[list[int]]]:
        """Which places of the share are still to come at `step`, and their batches."""
        is_due, batches = np.ones(len(self._shares[rank, worker]), dtype=bool), self._batches(rank, worker)
        for places in itertools.islice(batches, int(np.count_nonzero(self._turns(rank)[:step] == worker))):
            is_due[places] = False
        return is_due, batches

    def _batches(self, rank: int, worker: int) -> Iterator[list[int]]:
        """Places in the share: they pass through the shuffle buffer, and wait in their bucket until it is full."""
        batching, generator = self._batching, random.Random(f"{self._seed}-{rank}-{worker}")
        bucket_of = batching.buckets.bucket_of(self._catalog.seconds[self._shares[rank, worker]]).tolist()
        filling: dict[int, list[int]] = {}
        fill = partial(batching.buckets.fill, bucket_of=bucket_of, waiting=filling)
        if not batching.shuffle:
            yield from fill(range(len(bucket_of)))
            yield from filling.values()
            return
        # Not lhotse's `streaming_shuffle`, which leaves a third of a share that fits its buffer where it was.
        buffer = list(range(min(batching.buffer_size, len(bucket_of))))
        yield from fill(_displaced(buffer, range(len(buffer), len(bucket_of)), generator))
        generator.shuffle(buffer)
        last = [*fill(buffer), *filling.values()]
        generator.shuffle(last)  # or every epoch would end on a run of half-empty batches
        yield from last


def _interleaved(parts: Sequence[Rows]) -> tuple[Rows, Rows]:
    """Their rows, with each part spread evenly and in its order, and the number of the part of each row."""
    order = np.argsort(np.concatenate([(np.arange(len(part)) + 0.5) / len(part) for part in parts]), kind="stable")
    return np.concatenate(parts)[order], np.repeat(np.arange(len(parts)), list(map(len, parts)))[order]


def _displaced(buffer: list[int], arrivals: Iterable[int], generator: random.Random) -> Iterator[int]:
    """Each arrival takes a random slot of the buffer, and pushes out what was there."""
    for arrival in arrivals:
        slot = generator.randrange(len(buffer))
        yield buffer[slot]
        buffer[slot] = arrival
